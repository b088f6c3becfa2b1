# Trains the codec in fsq_codec.py, which lies beside this file: 16 kHz at 1.75 kbit/s.
batch_size: 8
steps: 600
log_every: 10
valid_every: 100
model:
  type: fsq_codec:FsqCodec
  width: 32
loss:
  mel: 15
  envelope: {type: "fsq_codec:EnvelopeLoss", weight: 10, milliseconds: 10}
discriminator:
  periods: []
  fft_sizes: []
  stft: {fft_sizes: [512], channels: 16}
optimizer:
  learning_rate: 1.0e-3
  warmup: 20
phases:
  reconstruction: 400
  discriminator: 30
data:
  valid_clips: 32
