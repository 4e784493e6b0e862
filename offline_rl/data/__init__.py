"""Recorded steps on the host: reading files, checking them, and cutting them into episodes."""
