# `tiny-fast`, with Whisper listening to its output. It needs the extra `transformers`.
base: tiny-fast
loss:
  teacher: 60
