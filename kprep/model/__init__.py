"""Whole models: loading Keras's files onto kprep's layers."""

from kprep.model.loading import load_model

__all__ = ["load_model"]
