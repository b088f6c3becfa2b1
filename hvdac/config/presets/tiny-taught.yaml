# `tiny-fast`, with Whisper listening to its output. It needs the extra `transformers`.
# In runs of 700 steps with one seed, the early layers helped, and the last did harm. Ten times the
# weight, longer excerpts, or `intelligibility` beside it gained nothing.
base: tiny-fast
loss:
  teacher: 60
