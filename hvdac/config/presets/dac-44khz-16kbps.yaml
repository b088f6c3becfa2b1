base: dac-44khz
model:
  n_codebooks: 18
  latent_dim: 128
