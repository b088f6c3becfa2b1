"""Plain torch modules: codecs, discriminators and losses, and the interfaces that they follow."""
