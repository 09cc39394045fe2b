"""What every tokenizer offers, and the machinery behind WordPiece."""
