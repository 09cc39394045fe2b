"""Vectors for tokens and texts."""
