# The model of tiny-fast with two channels: 16 kHz at 2.4 kbit/s. Extract with --channels keep.
base: tiny-fast
steps: 1000
model:
  type: rvq
  audio_channels: 2
  n_codebooks: 6
data:
  seconds: 0.4
