"""From pixels to features without torch: weights, the ONNX graph and its session."""
