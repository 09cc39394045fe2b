"""Files, text, tables and records."""
