"""Files, text, TFRecords, downloads and locks."""
