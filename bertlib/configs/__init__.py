"""What a model's config means, in each family. Nothing here needs TensorFlow."""
