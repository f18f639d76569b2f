"""The encoding kernel: rules from columns to columns.

Each is written once, against `ops.Ops`. TensorFlow is the reference engine. NumPy runs the same
rules on known values, and ONNX export runs them to build its graph.
"""
