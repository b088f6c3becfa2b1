# LibriSpeech's 960 training hours (openslr.org/12, CC BY 4.0), with their transcripts, for dac-16khz.
#   hvdac features extract --recipe features/librispeech.yaml --root LibriSpeech --out STORE
# Validate on other speakers:
#   hvdac features extract LibriSpeech/dev-clean --sample-rate 16000 --out STORE-valid
sample_rate: 16000
groups:
  clean:
    sources: [train-clean-100, train-clean-360]
    weight: 460 # its hours, so that every hour is drawn about equally often
  other:
    sources: [train-other-500]
    weight: 500
