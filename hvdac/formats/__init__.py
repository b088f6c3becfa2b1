"""The files in which each family of codecs is shipped."""
