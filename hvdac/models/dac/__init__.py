"""The Descript Audio Codec and its discriminators."""
