"""Lists a corpus's recordings, with their transcripts and other columns.

A source lists and reads named files, wherever they lie. A layout turns a manifest into rows, and
does not know whether its files are packed. Every label is settled before any audio is decoded, so
neither the order of an archive's members nor a cap can part a recording from its labels. That takes
random access, which is why a compressed tar is unpacked to a temporary file.
"""
