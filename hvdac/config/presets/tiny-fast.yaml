# A true DAC that learns speech in minutes on a CPU: 16 kHz at 1.6 kbit/s. A small model's step is
# mostly overhead for each layer, so it has three wide stages where `tiny` has four narrow ones.
# `dac-44khz-fast` has the reasons for its recipe.
task: codec
batch_size: 8
steps: 1500
log_every: 50
valid_every: 250
model:
  sample_rate: 16000
  encoder_dim: 16
  encoder_rates: [4, 5, 16]
  latent_dim: 64
  decoder_dim: 128
  decoder_rates: [16, 5, 4]
  n_codebooks: 4
  codebook_size: 256
quantizer_dropout: 0.25
discriminator:
  periods: []
  fft_sizes: []
  stft: {fft_sizes: [512], channels: 8}
optimizer:
  type: muon
  learning_rate: 4.0e-3
  warmup: 20
  schedule: wsd
  cooldown: 0.5
phases:
  reconstruction: null
codebooks:
  revive_after: 10
data:
  seconds: 0.399  # which fills 20 frames, with the samples that the odd stride loses
  valid_clips: 16
