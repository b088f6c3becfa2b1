# VoxCPM's causal VAE: 16 kHz, as 64 dimensions at 25 Hz, with DAC's losses.
base: dac-44khz
model:
  type: vae
  sample_rate: 16000
  encoder_dim: 128
  encoder_rates: [2, 5, 8, 8]
  decoder_rates: [8, 8, 5, 2]
  causal: true
  depthwise: true
  encoder_head: voxcpm
loss:
  kl: 5.0e-5
data:
  seconds: 0.8
  loudness_range: [-36, -10]
