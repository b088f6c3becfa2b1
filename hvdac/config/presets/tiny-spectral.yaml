# A small codec that learns speech in a few minutes on a CPU: 16 kHz at 1.6 kbit/s.
task: codec
batch_size: 16
steps: 4000
log_every: 50
valid_every: 500
model:
  type: spectral
  sample_rate: 16000
  stft_hop: 128
  stride: 5
  mel_bands: 128
  width: 192
  encoder_blocks: 2
  decoder_blocks: 2
  n_codebooks: 8
  codebook_size: 256
  codebook_dim: 8
  griffin_lim: 32
quantizer_dropout: 0.15
loss:
  mel: {weight: 0, fft_sizes: [512], bands: [80]}  # only for the log line
  commitment: 1
discriminator:
  periods: []
  fft_sizes: []
  stft: {fft_sizes: [512], channels: 8}
optimizer:
  type: muon
  learning_rate: 1.2e-2
  warmup: 20
  schedule: wsd
  cooldown: 0.5
phases:
  reconstruction: null
codebooks:
  revive_after: 10
data:
  seconds: 0.64
  shift_phase: false
  valid_clips: 16
