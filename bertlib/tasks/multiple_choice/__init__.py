"""The right one among the choices of a question."""
