"""What several formats share: reading files and repositories, and translating names."""
