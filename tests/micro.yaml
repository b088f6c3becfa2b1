# A codec with every part of the real one, as small as it can be.
batch_size: 4
steps: 4
log_every: 1
precision: fp32
device: cpu
compile: false
model:
  sample_rate: 16000
  encoder_dim: 2
  encoder_rates: [4, 5]
  decoder_dim: 16
  decoder_rates: [5, 4]
  n_codebooks: 3
  codebook_size: 16
discriminator:
  periods: []
  fft_sizes: [256]
data:
  seconds: 0.13
  valid_seconds: 0.5
