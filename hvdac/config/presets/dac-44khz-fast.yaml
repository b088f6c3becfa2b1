# The paper's model, with the settings that made small ones learn sooner on CPUs. At this size it
# has taken only a few steps, so the learning rate, the phase's length and the wait are untuned.
# - Muon with a cool-down reached a given mel distance sooner than AdamW. Its lead shrank with a
#   wider model and a longer run, so expect less at full size.
# - Steps without a discriminator cost much less, and in runs of minutes an adversarial phase
#   improved no score.
# - Reviving dead codes raised the bitrate efficiency.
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
