# The DAC paper's corpora, for dac-44khz. Groups take equal turns, so that every batch has
# full-band audio from every domain. Put or link each corpus under --root by these names.
#   hvdac features extract --recipe features/dac-paper.yaml --root DATA --out STORE
sample_rate: 44100
valid_fraction: 0.002
groups:
  speech-full-band:
    sources: [daps/train]
  speech-high-quality:
    sources: [vctk, vocalset, read_speech, french_speech]
  speech-unknown-quality: # mostly band-limited, so extraction warns of upsampling
    sources: [emotional_speech, common_voice, german_speech, russian_speech, spanish_speech]
  music-high-quality:
    sources: [musdb/train]
  music-unknown-quality:
    sources: [jamendo]
  general:
    sources: [audioset/unbalanced_train_segments, audioset/balanced_train_segments]
