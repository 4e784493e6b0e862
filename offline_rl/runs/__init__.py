"""A run on disk: its directory, record, logs and checkpoints, and when each is written."""
