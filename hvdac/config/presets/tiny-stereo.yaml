# The model of tiny-fast with two channels: 16 kHz at 2.4 kbit/s. Extract with --channels keep.
base: tiny-fast
batch_size: 4  # which is 8 channels
steps: 1500
model:
  type: rvq
  audio_channels: 2
  channelwise: true  # without it, so short a run learns to put every source in one place
  n_codebooks: 6
codebooks:
  revive_after: 20
data:
  seconds: 0.4
