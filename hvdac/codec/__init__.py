"""A trained codec: loading it, coding with it and scoring it. Nothing here trains."""
