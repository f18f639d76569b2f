"""Compiles a fused model's training step on TensorFlow's CPU, where that changes only its speed.

Keras never picks XLA for a CPU. But a fused step is hundreds of small ops and ten passes of the
optimizer over the kernel, which XLA runs in a third of the time, and without their temporaries.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from kprep.model.recording import Nest
from kprep.model.spent_iterators import SpentIterators
from kprep.shims import Tensor
from kprep.shims.tensorflow import KERNEL_ROWS

Node: TypeAlias = tf.compat.v1.NodeDef
Logs: TypeAlias = dict[str, Tensor]
Step: TypeAlias = Callable[[Iterator[Nest]], Logs]
Traced: TypeAlias = tf.types.experimental.ConcreteFunction

# Batches of one shape are compiled for once they have updated this many weights, or at the latest
# after this many steps. It is not a time, so that a seeded run rounds the same way each time.
_UPDATES_AHEAD, _MOST_STEPS_AHEAD = 2**25, 256

_REFUSALS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)

# The ops that XLA runs as TensorFlow does. It would skip a print, an assertion or the check of an
# index, draw other random numbers, and take longer over a convolution or a loop.
_SAME_UNDER_XLA = """
    Const Placeholder Identity IdentityN NoOp StopGradient PartitionedCall StatefulPartitionedCall
    ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp If StatelessIf
    Shape ShapeN Size Rank Reshape Squeeze ExpandDims Pack Unpack ConcatV2 ConcatOffset Transpose
    Slice StridedSlice StridedSliceGrad Tile Fill Range ZerosLike OnesLike BroadcastTo
    BroadcastGradientArgs DynamicStitch EnsureShape Cast Select SelectV2 ReverseV2 Ceil Floor Round
    InvertPermutation Bitcast BitwiseAnd
    Add AddV2 AddN Sub Mul MulNoNan RealDiv DivNoNan FloorDiv FloorMod Neg Abs Sign Reciprocal Pow
    Square SquaredDifference Sqrt SqrtGrad Rsqrt RsqrtGrad Exp Log Log1p Erf Erfc Maximum Minimum
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot IsFinite
    Sum Mean Prod Max Min All Any ArgMax Cumsum L2Loss MatMul BatchMatMulV2 BiasAdd BiasAddGrad
    Relu ReluGrad LeakyRelu LeakyReluGrad Elu EluGrad Selu SeluGrad Sigmoid SigmoidGrad Tanh
    TanhGrad Softplus Softmax LogSoftmax SoftmaxCrossEntropyWithLogits
"""


class XlaSteps:
    """Stands in for Keras's `train_function`, which is `plain`, and takes one step a call."""

    def __init__(
        self, plain: Step, weights: Sequence[keras.Variable], spent: SpentIterators
    ) -> None:
        self._plain, self._spent = plain, spent
        size = sum(math.prod(weight.shape) for weight in weights)
        self._steps_ahead = min(_UPDATES_AHEAD // max(size, 1), _MOST_STEPS_AHEAD)
        self._steps: collections.Counter[object] = collections.Counter()
        self._compiled: dict[object, Callable[..., Logs]] = {}
        self._may_compile = True

    def __call__(self, batches: Iterator[Nest]) -> Logs:
        self._spent.note(batches)
        if not self._may_compile:
            return self._plain(batches)
        batch = next(batches)
        logs = self._in_xla(batch, None)
        return self._plain(iter([batch])) if logs is None else logs

    def repeated(self, stack: Nest, count: int) -> Logs | None:
        """Takes a step on each of the first batches of a stack, in one loop. None if it did not."""
        return self._in_xla(stack, count) if self._may_compile else None

    def _in_xla(self, batch: Nest, count: int | None) -> Logs | None:
        leaves = keras.tree.flatten_with_path(batch)
        tensors = [x for _, x in leaves if x is not None]
        if not all(isinstance(x, tf.Tensor | np.ndarray) for x in tensors):
            return None
        shapes = ((path, None if x is None else (x.dtype, *x.shape)) for path, x in leaves)
        form = (count is None, *shapes)
        given = tensors if count is None else [np.array(count, np.int32), *tensors]
        if form in self._compiled:
            return self._compiled[form](*given)
        self._steps[form] += count or 1
        if self._steps[form] <= self._steps_ahead:
            return None
        traced = self._traced(batch, is_stack=count is not None)
        if _is_same_under_xla(traced.graph):
            self._compiled[form] = _compiled(traced if count is None else _looped(traced), given)
            # If XLA refuses a graph, it does so before anything has run.
            with contextlib.suppress(*_REFUSALS):
                return self._compiled[form](*given)
        self._may_compile = False
        return None

    def _traced(self, batch: Nest, is_stack: bool) -> Traced:
        """It calls the graph that Keras has traced, and takes the batch's tensors in a row."""
        leaves = keras.tree.flatten(batch)

        def step(*tensors: Tensor) -> Logs:
            given = iter(tensors)
            parts = [None if leaf is None else next(given) for leaf in leaves]
            return self._plain(iter([keras.tree.pack_sequence_as(batch, parts)]))

        specs = [tf.TensorSpec(x.shape[int(is_stack) :], x.dtype) for x in leaves if x is not None]
        return tf.function(step, autograph=False).get_concrete_function(*specs)


def has_no_strategy(model: keras.Model) -> bool:
    is_default = model.distribute_strategy is tf.distribute.get_strategy()
    return is_default and not tf.distribute.has_strategy()


def _looped(traced: Traced) -> Callable[..., Logs]:
    def loop(count: Tensor, *stacks: Tensor) -> Logs:
        def take(number: Tensor, _: Logs) -> tuple[Tensor, Logs]:
            return number + 1, traced(*[stack[number] for stack in stacks])

        blank = tf.nest.map_structure(
            lambda x: tf.zeros(x.shape, x.dtype), traced.structured_outputs
        )
        logs: Logs = tf.while_loop(lambda number, _: number < count, take, (0, blank))[1]
        return logs

    return loop


def _is_same_under_xla(graph: tf.Graph) -> bool:
    whole, known = graph.as_graph_def(), _SAME_UNDER_XLA.split()
    for nodes in (whole.node, *(function.node_def for function in whole.library.function)):
        named = {node.name: node for node in nodes}
        others = (node for node in nodes if node.op not in known and KERNEL_ROWS not in node.name)
        if not all(_fills_buckets(node, named) for node in others):
            return False
    return True


def _fills_buckets(node: Node, named: Mapping[str, Node]) -> bool:
    """Whether it is the sum in a metric such as AUC, whose indices are rounded probabilities."""
    if node.op != "UnsortedSegmentSum":
        return False
    source = named.get(node.input[1].split(":")[0])
    while source is not None and source.op in ("Cast", "Relu", "Sub"):
        source = named.get(source.input[0].split(":")[0])
    return source is not None and source.op == "Ceil"


def _compiled(traced: Callable[..., Logs], tensors: list[Tensor]) -> Callable[..., Logs]:
    """A concrete function is called in half the time of another."""
    step = tf.function(lambda *parts: traced(*parts), jit_compile=True, autograph=False)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in tensors]
    concrete: Callable[..., Logs] = step.get_concrete_function(*specs)
    return concrete
