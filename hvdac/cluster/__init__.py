"""Ranks, and the means of starting them."""
