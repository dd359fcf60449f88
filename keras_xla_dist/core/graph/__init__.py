"""What every stage knows about TensorFlow's graphs."""
