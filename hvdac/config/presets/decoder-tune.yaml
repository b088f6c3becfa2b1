# Tunes the decoder of the codec in --init on minutes of speech, from a track of its codes.
# docs/architecture.md says what stands behind each setting.
task: codec
batch_size: 8
steps: 400
log_every: 10
valid_every: 100
keep: 1
score: pesq
from_codes:
  track: auto
loss:
  mel: 0.1
  perceptual: 1
  intelligibility: 5
quantizer_dropout: 0.125
optimizer:
  learning_rate: 2.0e-5
  warmup: 10
  schedule: wsd
  cooldown: 0.5
  betas: [0.9, 0.99]
  weight_decay: 0
phases:
  reconstruction: null
data:
  seconds: 1.28
  valid_seconds: 10
  valid_clips: 32
