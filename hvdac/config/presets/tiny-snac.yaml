# A small SNAC with the recipe of tiny-fast: 16 kHz at 1.4 kbit/s, in codes at 25, 50 and 100 Hz.
base: tiny-fast
steps: 1000
model:
  type: rvq
  encoder_rates: [4, 5, 8]
  latent_dim: null
  decoder_rates: [8, 5, 4]
  depthwise: true
  noise: true
  encoder_head: snac
  n_codebooks: 3
  codebook_strides: [4, 2, 1]
codebooks:
  revive_after: 20
data:
  seconds: 0.4
  loudness_range: [-36, -10]
