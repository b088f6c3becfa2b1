# A codec that streams, and learns speech in minutes on a CPU: 16 kHz at 2 kbit/s, 40 ms of latency.
# The design comes from runs of 300 steps with one seed. A pitch that is classified beat one that is
# regressed, by about 0.2 PESQ. Training on the predicted pitch, noise with flat short spectra, the
# `perceptual` loss and blocks at each hop each added a little. A teacher or a GAN is untried.
task: codec
batch_size: 16
steps: 6000
log_every: 50
valid_every: 1000
model:
  type: causal-spectral
  sample_rate: 16000
  stft_hop: 128
  stride: 5
  mel_bands: 80
  width: 160
  encoder_blocks: 2
  decoder_blocks: 2
  n_codebooks: 10
  codebook_size: 256
quantizer_dropout: 0
loss:
  mel: {weight: 0, fft_sizes: [512], bands: [80]}  # only for the log line
  commitment: 1
  perceptual: 3
optimizer:
  type: muon
  learning_rate: 1.0e-2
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
  loudness_range: [-30, -12]
  valid_clips: 16
