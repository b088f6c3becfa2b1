# `decoder-tune` for a GPU and hours of any audio, with the DAC paper's losses and discriminators.
# It has taken only a few steps.
base: decoder-tune
batch_size: 32
steps: 50000
log_every: 50
valid_every: 1000
keep: 3
from_codes:
  context: 2
loss:
  mel: 15
  perceptual: 5
  intelligibility: null
quantizer_dropout: 0.25
average: 0.999
optimizer:
  learning_rate: 5.0e-5
  warmup: 500
  cooldown: 0.2
  betas: [0.8, 0.99]
  discriminator: {learning_rate: 1.0e-4}
phases:
  reconstruction: 0
  discriminator: 2000
data:
  seconds: 0.96
  valid_clips: 250
