"""A trained generator on disk: where one comes from, and what it is exported as."""
