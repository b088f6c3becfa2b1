"""Draws excerpts and batches from stores, as functions of the seed and the position."""
