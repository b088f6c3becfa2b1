"""The Descript Audio Codec: its modules, and the file formats of its weights."""
