# The store that bin/demo trains on.
#   hvdac features extract --recipe features/demo.yaml --root AUDIO_FOLDER --out STORE
sample_rate: 16000
groups:
  audio:
    sources: ["."]
