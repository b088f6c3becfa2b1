"""Adversarial training of any codec."""
