"""Layers and models to ONNX graphs, each checked against what it came from.

ONNX is an engine like NumPy and TensorFlow: a layer's own rule runs on `GraphTensor`s, and each
operation adds nodes. Nothing here knows any one layer.
"""
