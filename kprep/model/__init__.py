"""Whole models: a host part for raw data, a compiled part for the rest, and loading."""

from kprep.model.cut import split
from kprep.model.extending.api import extend
from kprep.model.loading import load_model
from kprep.model.models import Model, Sequential

__all__ = ["Model", "Sequential", "extend", "load_model", "split"]
