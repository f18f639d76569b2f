"""What a layer, a chain of them or a table of features computes, as data.

Each kind of plan has one walk, its `run`. An `Executor` says what the steps of that walk do in a
context: on columns, as calls of Keras layers, or as the nodes of an ONNX graph.
"""

from kprep.plan.executor import ON_COLUMNS, Executor
from kprep.plan.features import Features, Output, Unjoined
from kprep.plan.reads import Reads
from kprep.plan.steps import Apply, Chain, Opaque, Plan, Value, as_column, as_columns

__all__ = [
    "ON_COLUMNS",
    "Apply",
    "Chain",
    "Executor",
    "Features",
    "Opaque",
    "Output",
    "Plan",
    "Reads",
    "Unjoined",
    "Value",
    "as_column",
    "as_columns",
]
