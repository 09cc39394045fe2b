"""A label or a score for a text or a pair."""
