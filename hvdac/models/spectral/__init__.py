"""Codecs that work on spectra, and so run all of their layers at low rates."""
