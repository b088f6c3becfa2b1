"""Plans a run, builds its task and trainer, and records each launch."""
