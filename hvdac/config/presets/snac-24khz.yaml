# SNAC's speech model, whose codes Orpheus predicts: 24 kHz at 0.98 kbit/s, with DAC's losses.
base: dac-44khz
model:
  type: rvq
  sample_rate: 24000
  encoder_dim: 48
  decoder_dim: 1024
  depthwise: true
  noise: true
  encoder_head: snac
  n_codebooks: 3
  codebook_size: 4096
  codebook_strides: [4, 2, 1]
quantizer_dropout: 0
codebooks:
  revive_after: 1000
data:
  seconds: 0.768  # nine codes of the coarsest codebook
  loudness_range: [-36, -10]
