# The VAE of Stable Audio: stereo at 44.1 kHz, as 64 dimensions at 21.5 Hz, with DAC's losses.
base: dac-44khz
batch_size: 32
model:
  type: vae
  audio_channels: 2
  encoder_dim: 128
  encoder_rates: [2, 4, 4, 8, 8]
  encoder_widths: [128, 256, 512, 1024, 2048]
  decoder_dim: 2048
  decoder_rates: [8, 8, 4, 4, 2]
  decoder_widths: [1024, 512, 256, 128, 128]
  activation: snake_beta
  decoder_head: linear
  output_padding: false
  scale: softplus
loss:
  kl: 2.0e-4  # Stable Audio's 1e-4 weighs twice the divergence
data:
  seconds: 0.743  # 16 frames
  loudness_range: [-36, -10]
