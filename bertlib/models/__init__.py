"""Finding, reading and writing models."""
