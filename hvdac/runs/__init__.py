"""What a run starts from, and what it records of each launch."""
