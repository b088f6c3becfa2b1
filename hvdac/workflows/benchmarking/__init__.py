"""The commands that measure a machine or a step: `benchmark`, and `doctor --train`."""
