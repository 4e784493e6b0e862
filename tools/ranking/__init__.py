"""The parts of tools/rank.py."""
