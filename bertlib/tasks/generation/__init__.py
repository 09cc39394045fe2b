"""Writing text: translations and continuations."""
