"""Running a model on many rows, and searching for sequences."""
