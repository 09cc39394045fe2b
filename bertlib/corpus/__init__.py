"""Text for pre-training: sentences, shards, masking and vocabularies."""
