# `tiny-spectral` with a first codebook that is distilled from the track `teacher`: 16 kHz at 2.4
# kbit/s. It has more codebooks, since that one then does little for the sound.
# In runs of 1,200 steps with one seed, a higher frame rate, a larger codebook or a deeper encoder
# changed little in what the distilled tokens say.
base: tiny-spectral
steps: 2000
model:
  encoder_blocks: 3
  n_codebooks: 12
  split_quantizer: true
quantizer_dropout: 0.25
loss:
  distillation: 20
