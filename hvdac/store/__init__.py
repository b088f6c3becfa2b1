"""A feature store's files: reading, writing and copying them."""
