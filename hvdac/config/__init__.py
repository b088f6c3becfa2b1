"""Loads the config of a run, and holds the presets."""
