"""The training loop and the run folder. Knows no framework and no model."""
