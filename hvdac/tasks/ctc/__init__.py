"""A compact speech recogniser, to tell whether a codec's tokens keep the words."""
