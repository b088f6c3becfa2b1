"""Plans the stores that a recipe asks for, and builds them shard by shard."""
