"""TensorFlow's operators on the builder. Each module here adds to the table in `_translation`."""
