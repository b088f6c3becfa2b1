# A small VAE with the recipe of tiny-fast: 16 kHz, as 32 dimensions at 50 Hz.
base: tiny-fast
steps: 1000
model:
  type: vae
  latent_dim: 32
data:
  seconds: 0.4
  loudness_range: [-36, -10]
