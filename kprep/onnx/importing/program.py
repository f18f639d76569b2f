"""A checked graph, which runs on known values or adds itself to a tf graph."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Shape
from kprep.kernel.traced_state import TracedState
from kprep.onnx.importing.arrays import as_tensor, dtype_of
from kprep.onnx.importing.constants import constant_value
from kprep.onnx.importing.files import node_label
from kprep.onnx.importing.nodes import Run, Signature, read_node
from kprep.onnx.importing.operators import (
    OPERATORS,
    domain_of,
    is_constant,
    opsets_of,
    signature_of,
)
from kprep.onnx.importing.sizes import WorkBudget, bytes_of, check_held
from kprep.onnx.importing.tensors import (
    Sparse,
    checked_shape,
    computable_type,
    damaged,
    dtype_name,
    read_sparse,
    read_tensor,
)

if TYPE_CHECKING:
    import onnx

_MODEL = "The ONNX model"
# These read only as much of their first input as they give.
_SELECTING = ("ArrayFeatureExtractor", "Gather", "Shape")
_FAILURES = (ValueError, TypeError, OverflowError, tf.errors.InvalidArgumentError)


class _Inferred(Exception):
    """Ends a trace early. tf.function would build a function from it, and then trace again."""


@dataclass(frozen=True)
class Port:
    """What a graph declares of an input or output. None where it says nothing."""

    dtype: np.dtype | None
    shape: Shape | None


@dataclass
class _Step:
    """A node, ready to run.

    Attributes:
        scope: Its name in a tf graph, whose own errors then name it.
        read_whole: The inputs that it may read all of.
        spent: The values that no later step needs.
        sound: The dtypes of inputs that have passed the signature's check.
    """

    label: str
    scope: str
    inputs: list[str]
    output: str
    signature: Signature
    run: Run
    read_whole: list[str]
    spent: list[str] = field(default_factory=list)
    sound: set[tuple[np.dtype | None, ...]] = field(default_factory=set)

    def apply(self, operands: list[Array | None], is_traced: bool) -> Array:
        dtypes = tuple(None if x is None else dtype_of(x) for x in operands)
        if dtypes not in self.sound:
            self.signature.check_dtypes(dtypes)
            self.sound.add(dtypes)
        if is_traced:
            with tf.name_scope(self.scope):
                return self.run(*operands)
        result = self.run(*operands)
        # NumPy gives a scalar as the bare value.
        return np.asarray(result, object if isinstance(result, bytes) else None)


class Program:
    """Built from a self-contained model whose operators are all supported.

    Attributes:
        fixed_inputs: Inputs of the graph that have an initializer, and so are constants here.
        state: What a traced function reads, for a SavedModel to find.
        needs_64_bits: Whether the graph holds an integer that 32 bits cannot.
    """

    def __init__(self, model: "onnx.ModelProto", owner: str) -> None:
        self._owner, self._floats = owner, TracedState()
        self._constants: dict[str, np.ndarray] = {}
        self._constant_sizes: dict[str, int] = {}
        self._steps: list[_Step] = []
        self._defined: set[str] = set()
        self.state = tf.Module()
        self.state.parts = [self._floats]
        self.needs_64_bits = False
        self._is_from_sklearn = model.producer_name == "skl2onnx"
        graph = model.graph
        for tensor in graph.initializer:
            self._add_constant(tensor.name, read_tensor(tensor, f"Tensor {tensor.name!r}"))
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            self._add_constant(name, read_sparse(sparse, f"Tensor {name!r}"))
        self.fixed_inputs = [info.name for info in graph.input if info.name in self._constants]
        self.inputs: dict[str, Port] = {}
        for info in graph.input:
            if info.name not in self._constants:
                self._define(info.name)
                self.inputs[info.name] = _port(info, f"Input {info.name!r}")
                if self.inputs[info.name].dtype is None:
                    raise damaged(_MODEL, f"input {info.name!r} has no type")
        opsets = opsets_of(model)
        for node in graph.node:
            self._add_node(node, opsets)
        self.outputs = {info.name: _port(info, f"Output {info.name!r}") for info in graph.output}
        if absent := [name for name in self.outputs if name not in self._defined]:
            raise damaged(_MODEL, f"nothing makes its outputs {absent}")
        last_use = {name: step for step in self._steps for name in (step.output, *step.inputs)}
        for name, step in last_use.items():
            if name and name not in self.outputs:
                step.spent.append(name)

    def _define(self, name: str) -> None:
        if not name or not isinstance(name, str) or name in self._defined:
            raise damaged(_MODEL, f"the name {name!r} is not valid, or is given to two values")
        self._defined.add(name)

    def _add_constant(self, name: str, value: np.ndarray | Sparse) -> None:
        self._define(name)
        array = self._constants[name] = value.dense() if isinstance(value, Sparse) else value
        # The shims copy what is read-only, so no caller can change a constant through an output.
        array.flags.writeable = False
        self.needs_64_bits |= _is_wide(array)
        self._constant_sizes[name] = bytes_of(array)

    def _add_node(self, proto: "onnx.NodeProto", opsets: dict[str, int]) -> None:
        label, signature = node_label(proto), signature_of(proto, opsets)
        if signature is None or len(proto.output) != 1:
            raise damaged(_MODEL, f"{label} has outputs {list(proto.output)}, not one")
        if absent := [name for name in proto.input if name and name not in self._defined]:
            raise damaged(_MODEL, f"{label} reads {absent}, which nothing before it makes")
        (output,) = proto.output
        if is_constant(proto):
            self._add_constant(output, constant_value(proto, opsets[""]))
            return
        self._define(output)
        try:
            node = read_node(proto, signature, self._is_from_sklearn)
            run = OPERATORS[domain_of(proto)][proto.op_type](node)
        except _FAILURES as error:
            raise _reworded(error, f"{self._owner} cannot build {label}") from None
        self.state.parts += node.state
        self.needs_64_bits |= any(map(_is_wide, node.attributes.values()))
        scope = re.sub(r"[^A-Za-z0-9_.]", "_", f"{proto.op_type}.{proto.name or output}")
        inputs = list(proto.input)
        read_whole = list(filter(None, inputs[proto.op_type in _SELECTING :]))
        self._steps.append(_Step(label, scope, inputs, output, signature, run, read_whole))

    def run(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """Takes and gives NumPy arrays, or tf tensors while TensorFlow traces."""
        is_traced = not tf.executing_eagerly()
        if is_traced:
            values = {name: as_tensor(x) for name, x in feeds.items()}
            values.update((name, self._traced_constant(name)) for name in self._constants)
        else:
            values = {**self._constants, **feeds}
        sizes: dict[str, int] = {}
        held, budget = 0, WorkBudget(values[name] for name in feeds)
        # Overflow and NaN are results here, as they are in any ONNX runtime.
        with np.errstate(all="ignore"):
            for step in self._steps:
                operands = [values[name] if name else None for name in step.inputs]
                try:
                    result = values[step.output] = step.apply(operands, is_traced)
                    sizes[step.output] = bytes_of(result)
                    held += sizes[step.output] - sum(sizes.get(name, 0) for name in step.spent)
                    check_held(held)
                    touched = [step.output, *step.read_whole]
                    size = max(sizes.get(x) or self._constant_sizes.get(x, 0) for x in touched)
                    values[step.output] = budget.charge(size, [values[x] for x in touched])
                    for name in step.spent:
                        del values[name]
                except _FAILURES as error:
                    context = f"{self._owner} failed at {step.label}, given {_described(operands)}"
                    raise _reworded(error, context) from None
        return {name: self._checked_output(name, values[name]) for name in self.outputs}

    def _traced_constant(self, name: str) -> tf.Tensor:
        array = self._constants[name]
        if array.dtype not in (np.float16, np.float32, np.float64):
            return as_tensor(array)
        # Given a constant, TensorFlow's optimizer turns NaN * 0 into 0, and x / c into x * (1 / c).
        flat = self._floats.array_for(tf.constant(0), name, array.ravel)
        return tf.reshape(flat, array.shape)

    def _checked_output(self, name: str, x: Array) -> Array:
        declared, dtype = self.outputs[name], dtype_of(x)
        if declared.dtype is not None and declared.dtype != dtype:
            raise TypeError(
                f"{self._owner} declares output {name!r} as {dtype_name(declared.dtype)}, but its "
                f"nodes give {dtype_name(dtype)}. Add a Cast, or correct the declared type."
            )
        shape = declared.shape
        if not isinstance(x, tf.Tensor) or shape is None or len(shape) != len(x.shape):
            return x
        # Converters get shapes wrong at times, so theirs only fill in what tracing cannot tell.
        sizes = [shape[axis] if axis and n is None else n for axis, n in enumerate(x.shape)]
        return x if sizes == list(x.shape) else tf.ensure_shape(x, sizes)

    def infer(self, shapes: dict[str, Shape]) -> dict[str, tf.TensorSpec]:
        """The outputs for inputs of these shapes. Raises what tracing can find wrong."""
        specs = [tf.TensorSpec(shapes[name], port.dtype) for name, port in self.inputs.items()]
        found = {}

        def trace(*tensors: tf.Tensor) -> None:
            for name, x in self.run(dict(zip(self.inputs, tensors, strict=True))).items():
                found[name] = tf.TensorSpec(x.shape, x.dtype)
            raise _Inferred

        with contextlib.suppress(_Inferred):
            tf.function(trace, autograph=False).get_concrete_function(*specs)
        return found


def _port(info: "onnx.ValueInfoProto", what: str) -> Port:
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise TypeError(f"{what} has a {kind}. Export the model with dense tensors only.")
    declared = info.type.tensor_type
    dtype = computable_type(declared.elem_type, what) if declared.elem_type else None
    dims = declared.shape.dim
    # Some converters write -1 for a size that is not known.
    checked_shape([max(dim.dim_value, 0) for dim in dims], what)
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims
    )
    return Port(dtype, sizes if declared.HasField("shape") else None)


def _is_wide(value: object) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or not value.size:
        return False
    return bool(value.min() < -(2**31) or value.max() >= 2**31)


def _described(operands: Sequence[Array | None]) -> str:
    given = [x for x in operands if x is not None]
    return ", ".join(f"{dtype_name(dtype_of(x))} {tuple(x.shape)}" for x in given)


def _reworded(error: Exception, context: str) -> Exception:
    reason = str(error)
    if isinstance(error, tf.errors.OpError):
        reason = re.sub(r"\{\{.*?\}\} ?| ?\[Op:.*", "", error.message, flags=re.DOTALL)
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{context}. {reason}")
