# Trains a small decoder that streams, on minutes of speech, for the codes of the codec in --init.
task: codec
batch_size: 16
steps: 3000
log_every: 50
valid_every: 500
keep: 1
score: pesq
model:
  type: new-decoder
from_codes:
  track: auto
quantizer_dropout: 0.125
loss:
  mel: {weight: 0, fft_sizes: [512], bands: [80]}  # only for the log line
  perceptual: 3
optimizer:
  type: muon
  learning_rate: 1.0e-2
  weight_decay: 0.3  # minutes of codes are soon learned by heart
  warmup: 20
  schedule: wsd
  cooldown: 0.5
phases:
  reconstruction: null
data:
  seconds: 0.64
  valid_seconds: 10
  valid_clips: 32
