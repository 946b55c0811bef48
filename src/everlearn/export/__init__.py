"""A model as one ONNX graph: writing it, and running it without torch."""
