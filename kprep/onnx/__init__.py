"""ONNX graphs as Keras layers. Needs the `onnx` extra, which is imported on first use."""
