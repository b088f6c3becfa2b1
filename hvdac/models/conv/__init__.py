"""The convolutional codec, of which DAC and its descendants are settings."""
