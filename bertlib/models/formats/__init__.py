"""BERT as TensorFlow's other libraries store it. No stored graph or code is ever run."""
