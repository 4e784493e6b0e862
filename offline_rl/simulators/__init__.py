"""Environments: making them with their benchmark's physics, stepping many side by side, and filming them."""
