# A small codec that learns something on a CPU in minutes: 16 kHz at 1.6 kbit/s.
task: codec
batch_size: 8
steps: 600
log_every: 10
valid_every: 100
model:
  sample_rate: 16000
  encoder_dim: 8
  encoder_rates: [2, 4, 5, 8]
  decoder_dim: 128
  decoder_rates: [8, 5, 4, 2]
  n_codebooks: 4
  codebook_size: 256
discriminator:
  periods: []
  fft_sizes: [512]
optimizer:
  learning_rate: 1.0e-3
  warmup: 20
phases:
  reconstruction: 400
  discriminator: 30
average: 0.95
codebooks:
  revive_after: 10
data:
  valid_clips: 32
