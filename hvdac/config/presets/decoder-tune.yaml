# Tunes the decoder of the codec in --init on minutes of speech, from a track of its codes.
# The settings come from runs of 50 to 200 steps on Mimi and one voice, each with one seed and
# scored on a few clips, so small differences may be noise.
# - The mel, STFT and complex spectral losses lowered PESQ or left it level, and a waveform loss
#   added nothing. `perceptual` raised it, but only with narrow bands and at PESQ's listening level.
# - `intelligibility` kept STOI from falling, and a little `mel` kept the quiet bands in place.
# - Rates from 1e-5 to 4e-5 did about equally well, and an EMA gained nothing. A rate of 1e-4 did
#   harm and Muon did not help, but those two were tried only with cruder losses.
# - Tuning the whole decoder beat tuning its transformer alone. Quantizer dropout costs some gain.
# - Whether a discriminator would help in so short a run is untried.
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
