base: dac-44khz
model:
  sample_rate: 24000
  encoder_rates: [2, 4, 5, 8]
  decoder_rates: [8, 5, 4, 2]
  n_codebooks: 32
