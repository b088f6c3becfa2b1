"""Reads corpora, writes and reads stores, and samples training excerpts, without torch."""
