"""Search over a corpus: its files, its index, and the ways to rank."""
