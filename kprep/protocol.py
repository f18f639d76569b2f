"""What a layer of your own is made from. docs/own_layers.md shows how."""

from kprep.kernel.ops import Ops
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.numbers import NumberLayer
from kprep.plan import Reads
from kprep.stats.state import State

__all__ = ["Adaptable", "EncodingLayer", "NumberLayer", "Ops", "Reads", "State"]
