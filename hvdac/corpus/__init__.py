"""Lists a corpus's recordings, with their transcripts and other columns."""
