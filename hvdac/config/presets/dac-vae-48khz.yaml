# DAC's layers around a VAE: 48 kHz, as 128 dimensions at 50 Hz. Its settings are untried at length.
base: dac-44khz
model:
  type: vae
  sample_rate: 48000
  encoder_rates: [2, 4, 5, 4, 6]
  encoder_dim: 48
  decoder_rates: [6, 4, 5, 4, 2]
  decoder_dim: 2048
  latent_dim: 128
data:
  seconds: 0.5
  loudness_range: [-36, -10]
