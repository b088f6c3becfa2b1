"""Adversarial training of any codec, and the use of a trained one."""
