"""What leaves the training site: a run without private data, and its ONNX file."""
