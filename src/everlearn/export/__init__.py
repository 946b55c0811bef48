"""Writing a model as one ONNX graph."""
