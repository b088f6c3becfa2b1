"""Plumbing that every other package uses: errors, files, messages, settings and signals."""
