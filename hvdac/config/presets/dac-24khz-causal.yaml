# DAC's 24 kHz model with causal layers, which streams in frames of 13 ms. It is untried at length.
base: dac-24khz
model:
  type: rvq
  causal: true
data:
  loudness_range: [-36, -10]  # a stream cannot be levelled
