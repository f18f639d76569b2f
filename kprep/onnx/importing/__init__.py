"""ONNX preprocessing graphs to Keras layers."""
