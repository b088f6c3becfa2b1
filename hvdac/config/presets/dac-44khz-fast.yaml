# The paper's model, with the settings that made small ones learn sooner on CPUs. At this size it
# has taken only a few steps: docs/architecture.md says what stands behind each setting.
base: dac-44khz
optimizer:
  type: muon
  learning_rate: 3.0e-4
  warmup: 1000
  schedule: wsd
  discriminator: {type: adamw, learning_rate: 1.0e-4}
phases:
  reconstruction: 50000
codebooks:
  revive_after: 100
