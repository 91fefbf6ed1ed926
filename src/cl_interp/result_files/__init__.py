"""What a finished run holds, and its files: all that the report may read."""
