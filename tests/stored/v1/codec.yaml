task: codec
batch_size: 4
seed: 0
model:
  sample_rate: 16000
  encoder_dim: 2
  encoder_rates: [4, 5]
  latent_dim: null
  decoder_dim: 16
  decoder_rates: [5, 4]
  n_codebooks: 3
  codebook_size: 16
  codebook_dim: 8
discriminator:
  periods: []
  fft_sizes: [256]
loss:
  mel: 15.0
  features: 2.0
  adversarial: 1.0
  commitment: 0.25
  codebook: 1.0
optimizer:
  learning_rate: 0.0001
  decay: 0.999996
  betas: [0.8, 0.99]
  weight_decay: 0.01
  warmup: 0
clip:
  generator: 1000.0
  discriminator: 10.0
quantizer_dropout: 0.5
data:
  seconds: 0.13
  valid_seconds: 0.5
  valid_clips: 250
  loudness: -16.0
  min_loudness: -40.0
  tries: 8
  shift_phase: true
  weights: {}
freeze: []
phases:
  reconstruction: 2
  discriminator: 1000
codebooks:
  revive_after: 2
average: 0.9
steps: 4
epochs: null
log_every: 1
valid_every: 1000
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
compile: false
recompute: false
deterministic: false
