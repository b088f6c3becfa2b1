"""Corpora, feature stores and sampling, in NumPy alone."""
