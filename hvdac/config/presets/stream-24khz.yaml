# A full-size codec that streams: 24 kHz at 6 kbit/s, with 30 ms of latency and under 700 MFLOP for
# each second. It has taken only a few steps, so it is untried at length.
base: spectral-24khz
model:
  type: causal-spectral
  stride: 3
  mel_bands: 128
  width: 384
  encoder_blocks: 4
  decoder_blocks: 4
  hop_width: 192
  hop_blocks: 4
  n_codebooks: 18
loss:
  perceptual: 3
data:
  seconds: 0.96
  loudness_range: [-36, -10]  # a stream cannot be levelled
