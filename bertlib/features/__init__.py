"""From texts to rows of ids, windows and records."""
