"""What gets trained."""
