"""Runs a training step eagerly or as replayed graphs, and checks the fast one."""
