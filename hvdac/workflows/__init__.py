"""The work behind each command, as functions. Some of them are the public API."""
