"""Each task's data, features, metrics and predictions."""
