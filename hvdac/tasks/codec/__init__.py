"""The Descript Audio Codec."""
