base: tiny-spectral
model:
  split_quantizer: true
loss:
  distillation: 5
