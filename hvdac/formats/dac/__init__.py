"""The files that hold a DAC: its own package's, transformers' and other programs'."""
