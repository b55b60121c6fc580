"""Worker processes: starting them, asking them, timing them and replacing them. Nothing here knows of attention."""
