"""`Backend`: all that kprep asks of a framework. The defaults are those of plain NumPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, Union

import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape

if TYPE_CHECKING:
    import jax
    import torch
    from jax.experimental.sparse import BCOO

TfTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
# Quoted, so that a framework that is not in use stays unloaded.
JaxTensor: TypeAlias = Union["jax.Array", "BCOO"]
Tensor: TypeAlias = Union[np.ndarray, TfTensor, JaxTensor, "torch.Tensor"]
T = TypeVar("T")


class Kernel(Protocol):
    """What a compiled step needs to know of a layer.

    Attributes:
        key: What `Backend.register` gave for its call on known tensors.
    """

    owner: str
    key: str

    @property
    def dtype(self) -> str: ...

    @property
    def sparse(self) -> bool: ...

    @property
    def takes_strings(self) -> bool: ...

    @property
    def vector_is_row(self) -> bool:
        """Whether rank 1 means one row of many values, not many rows of one."""

    def output_shape(self, shapes: Sequence[Shape]) -> Shape: ...

    def largest_integer(self) -> int:
        """The greatest result, if it gives integers."""

    def on_columns(self, columns: list[Column]) -> Column:
        """Runs it in a tf graph that another framework is to inline."""

    def on_tensors(self, inputs: list[Tensor]) -> Tensor:
        """Runs it on known tensors."""


class Backend:
    """One framework's tensors, to columns and back, and its compiled step.

    Attributes:
        compiles_sparse: Whether a model with a sparse layer can keep `jit_compile` on.
        has_module_hooks: Whether a layer is also a module of the framework, with its own call.
        weights_are_tf: Whether a tf graph can read a layer's weights.
        exact_ops: By name, its own form of each op of Keras's that would cut float64 to 32 bits,
            or move a tensor to another device.
    """

    name = "numpy"
    compiles_sparse = True
    has_module_hooks = False
    weights_are_tf = False
    exact_ops: Mapping[str, Callable[..., Tensor]] = {}

    def to_column(self, x: Tensor, owner: str) -> Column:
        raise NotImplementedError

    def from_column(self, column: Column) -> Tensor:
        raise NotImplementedError

    def from_tensor(self, tensor: Tensor) -> Tensor:
        """A dense, numeric tf tensor as this framework's, on the same memory where it can."""
        return np.array(tensor)

    def shared_tensor(self, x: Tensor) -> Tensor | None:
        """A tf tensor on `x`'s own memory, if a column could only copy that."""
        return None

    def is_dense(self, x: object) -> bool:
        """Whether `x` is a dense tensor of numbers that its own ops can compute on here."""
        return False

    def is_traced(self, x: object) -> bool:
        """Whether `x` has no values yet, and is not a tf graph's, which the kernel runs on."""
        return False

    def tracks_gradient(self, x: object) -> bool:
        """Whether only its own ops would keep the gradient of `x`."""
        return self.is_traced(x)

    def is_compiling(self) -> bool:
        """Whether a compiler is reading the Python code that runs now."""
        return False

    def held_dtype(self, dtype: str) -> str:
        """The dtype in which it holds values of `dtype`."""
        return dtype

    def model_dtype(self, dtype: str, keras_keeps_64_bits: bool) -> str:
        """The dtype in which Keras's data adapters hand `dtype` to a model."""
        return self.held_dtype(dtype)

    def may_be_narrowed(self, x: Tensor, wide: str, keras_keeps_64_bits: bool) -> bool:
        """Whether `x` looks as a model's input of the dtype `wide` does once Keras has cut it."""
        return False

    def has_accelerator(self) -> bool:
        return False

    def has_float64(self, x: Tensor) -> bool:
        """Whether the device of `x` computes in float64."""
        return self.held_dtype("float64") == "float64"

    def together(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors on one device, where its ops would not move them: the first's accelerator,
        or if that is on the host, another's."""
        return tensors

    def to_device(self, x: Tensor, like: Callable[[], Tensor]) -> Tensor:
        """`x` on the device of what `like` gives, where a new tensor is not there already."""
        return x

    def densify(self, column: Column, like: Callable[[], Tensor]) -> Tensor:
        """Expands a sparse column on the device of what `like` gives."""
        raise NotImplementedError

    def constant(self, values: np.ndarray, dtype: str, like: Tensor) -> Tensor:
        """Known values as a tensor that computes with `like`, also while compiling."""
        raise NotImplementedError

    def count(self, ids: Tensor, weights: Tensor, depth: int, dtype: str, sparse: bool) -> Tensor:
        """Adds up `weights` by id along the last axis, keeping their gradient. Skips id -1."""
        raise NotImplementedError

    def take_rows(self, matrix: Tensor, ids: Tensor, more: Tensor | None) -> tuple[Tensor, Tensor]:
        """`matrix[ids]`, and `matrix[more]` for a vector. The two share one dense gradient."""
        return matrix[ids], None if more is None else matrix[more]

    def shaped_like(self, x: Tensor, like: Tensor) -> Tensor:
        """A matrix that has the shape of `like`, in a form in which a tracer knows that."""
        return x

    def join_sparse(self, matrices: Sequence[Tensor]) -> Tensor:
        """Dense and sparse matrices side by side as a sparse one, keeping their gradient."""
        raise NotImplementedError

    def register(self, on_tensors: Callable[[list[Tensor]], Tensor]) -> str:
        """A key by which a compiled step finds a bound method, valid while its object lives."""
        return ""

    def call_traced(self, kernel: Kernel, inputs: list[Tensor]) -> Tensor:
        """Runs a kernel inside the compiled step that `inputs` belong to."""
        raise NotImplementedError

    def outside_graph(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls what the compiler must not read."""
        return function(*arguments)

    def run_while_tracing(self, function: Callable[..., None]) -> Callable[..., None]:
        """Marks a function that sets up what a graph then uses, and is no part of that graph."""
        return function

    def forget_traces(self) -> None:
        """Makes every compiled function trace again, as one of them holds outdated constants."""
