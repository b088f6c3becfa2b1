task: ctc
batch_size: 2
seed: 0
model:
  width: 8
  layers: 1
  context: 0
  frame_rate: 50.0
masks:
  time: 0.1
  bands: 0.15
  codes: 0.2
vocabulary: null
optimizer:
  learning_rate: 0.002
  decay: 0.9995
  betas: [0.9, 0.98]
  weight_decay: 0.01
  warmup: 100
clip: 5.0
average: 0.99
steps: 4
epochs: null
log_every: 1
valid_every: 500
save_every: null
save_minutes: 10.0
keep: 1
milestones: {}
patience: null
max_skips: 20
step_timeout: 300.0
max_time: null
micro_batch: null
precision: fp32
device: cpu
threads: null
compile: true
recompute: false
deterministic: false
