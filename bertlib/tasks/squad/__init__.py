"""The answer to a question in a passage."""
