# `spectral-24khz` with both kinds of teacher. It has taken only a few steps, and is untried at
# length. First run `hvdac features embed openai/whisper-small STORE --track teacher`.
base: spectral-24khz
batch_size: 32
model:
  split_quantizer: true
loss:
  teacher: {weight: 60, model: openai/whisper-small}
  distillation: {weight: 20, width: 1024}
data:
  seconds: 3.2  # the published recipes give the teacher and the encoder 3 to 10 s
