"""What programs that build a TensorFlow 1 graph need."""
