"""Scores of a reconstruction against its original. They know no model."""
