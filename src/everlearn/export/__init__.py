"""Writing a model as one ONNX graph, and reading what such a file says of itself."""
