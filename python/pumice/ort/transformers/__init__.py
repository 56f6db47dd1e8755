"""The one part of ONNX Runtime's tools for transformers that libraries need in order to run a model."""
