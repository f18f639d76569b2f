"""Layers and models to ONNX graphs, each checked against what it came from."""
