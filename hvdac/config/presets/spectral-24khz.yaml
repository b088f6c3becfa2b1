# A full-size spectral codec that predicts its own phase: 24 kHz at 4 kbit/s. It has taken only a
# few steps, so its sizes and rates are a starting point and not a result.
task: codec
batch_size: 72
steps: 400000
model:
  type: spectral
optimizer:
  type: muon
  learning_rate: 5.0e-4
  warmup: 1000
  schedule: wsd
  discriminator: {type: adamw, learning_rate: 1.0e-4}
phases:
  reconstruction: 20000
codebooks:
  revive_after: 100
data:
  seconds: 0.64
