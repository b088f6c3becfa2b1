# The model of tiny-fast with causal layers, which streams in frames of 20 ms: 16 kHz at 1.6 kbit/s.
base: tiny-fast
steps: 1000
model:
  type: rvq
  causal: true
data:
  seconds: 0.4
  loudness_range: [-36, -10]  # a stream cannot be levelled
