"""Decodes, resamples and measures audio, in NumPy."""
