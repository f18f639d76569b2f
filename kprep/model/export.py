"""A SavedModel of both halves of a model, which takes raw input."""

import keyword
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kprep.columns.features import FeatureSpec
from kprep.drafts import draft_of
from kprep.model.preprocess import Preprocess
from kprep.shims import from_column
from kprep.shims.backend import TfTensor

# The arrays that a signature takes in place of a ragged tensor.
_LIST_PARTS = ("_values", "_row_splits")


def write_saved_model(
    preprocess: Preprocess,
    core: keras.Model,
    path: Any,
    input_signature: Any,
    verbose: Any,
    **options: Any,
) -> None:
    specs = list(map(_spec_of, preprocess.specs))
    signature = input_signature or [preprocess.pack_inputs(specs)]
    given = keras.tree.flatten(signature)
    names = [getattr(spec, "name", None) for spec in given]
    if len(given) == len(specs):
        names = [name or spec.name for name, spec in zip(names, preprocess.specs, strict=True)]
    arguments = _arguments(given, [name or "input" for name in names])
    named = [
        parts[0] if isinstance(spec, tf.TensorSpec) else spec
        for spec, parts in zip(given, arguments, strict=True)
    ]
    is_native = keras.backend.backend() == "tensorflow"
    with tempfile.TemporaryDirectory() as folder:
        module = tf.Module()
        if is_native:

            def run_core(tensors: list[TfTensor]) -> object:
                return core(preprocess.pack(tensors))

        else:
            module.core = _in_tensorflow(core, list(preprocess.outputs), folder, options)

            def run_core(tensors: list[TfTensor]) -> object:
                return module.core.serve(list(map(_dense, tensors)))

        def serve(inputs: object) -> object:
            encoded = preprocess.encode(preprocess.read(inputs))
            return run_core([from_column(column, "tensorflow") for column in encoded])

        signature = keras.tree.pack_sequence_as(signature, named)
        module.serve = tf.function(serve, input_signature=signature, autograph=False)
        traced = module.serve.get_concrete_function()
        # Tracing has made the layers' tables and variables, which the file must hold too.
        module.used_variables = list(traced.variables)
        module.tables = [
            layer.traced_state for layer in preprocess.layers if hasattr(layer, "traced_state")
        ]
        # jax's half has gradients that cannot be saved twice, and serving needs none.
        no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        flat = _on_plain_tensors(module.serve, signature, arguments)
        with draft_of(path, is_folder=True) as draft:
            signatures = {"serve": flat, "serving_default": flat}
            tf.saved_model.save(module, draft, signatures, no_gradients)
    if verbose or verbose is None:
        keys = [part.name for parts in arguments for part in parts]
        print(f"Saved to {path}. Its `serve` takes {signature[0]}, and its signatures {keys}.")


def _spec_of(spec: FeatureSpec) -> tf.TypeSpec:
    shape = (None, *spec.shape)
    if spec.shape == (None,):
        return tf.RaggedTensorSpec(shape, spec.dtype, ragged_rank=1)
    return tf.TensorSpec(shape, spec.dtype)


def _in_tensorflow(
    core: keras.Model, names: list[str], folder: str, options: dict[str, object]
) -> tf.Module:
    """Only Keras can turn jax's or torch's half into TensorFlow, and only as a file."""
    # By position, as the core's inputs may be named after any column.
    by_name = core.input if isinstance(core.input, dict) else {names[0]: core.input}
    inputs = [by_name[name] for name in names]
    dense = [tf.TensorSpec(x.shape, x.dtype, f"input_{n}") for n, x in enumerate(inputs)]
    listed = keras.Model(inputs, core.output)
    try:
        listed.export(folder, verbose=False, input_signature=[dense], **options)
    except (AttributeError, ImportError) as error:
        if keras.backend.backend() != "torch":
            raise
        raise ValueError(
            f"Keras cannot write {core.name!r} as a SavedModel on torch. Save the model as a "
            f".keras file, load it on tensorflow or jax, and export it there. ({error})"
        ) from error
    return tf.saved_model.load(folder)


def _arguments(specs: Sequence[tf.TypeSpec], names: Sequence[str]) -> list[list[tf.TensorSpec]]:
    """For each input, the plain tensors that a signature takes, under names that it allows."""
    taken: set[str] = set()
    arguments: dict[int, list[tf.TensorSpec]] = {}

    def is_changed(place: int) -> bool:
        is_plain = isinstance(specs[place], tf.TensorSpec)
        return not is_plain or _allowed(names[place]) != names[place]

    # A name that needs no change has the first claim to itself.
    for place in sorted(range(len(specs)), key=is_changed):
        parts = tf.nest.flatten(specs[place], expand_composites=True)
        endings: Sequence[str] = [f"_{number}" for number in range(len(parts))]
        if len(parts) <= len(_LIST_PARTS):
            endings = _LIST_PARTS if len(parts) > 1 else [""]
        arguments[place] = [
            tf.TensorSpec(part.shape, part.dtype, _unused(_allowed(names[place] + ending), taken))
            for part, ending in zip(parts, endings, strict=True)
        ]
    return [arguments[place] for place in range(len(specs))]


def _allowed(name: str) -> str:
    """TensorFlow lowers a name, and it must suit both a graph's node and a Python argument."""
    name = re.sub(r"[^a-z0-9_./>-]+", "_", name.lower())
    if not re.match(r"[a-z0-9.]", name):
        name = f"input{name}"
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def _unused(name: str, taken: set[str]) -> str:
    def as_argument(name: str) -> str:
        return re.sub(r"\W", "_", name if name[0].isalpha() else f"arg_{name}")

    unused, number = name, 1
    while as_argument(unused) in taken:
        number += 1
        unused = f"{name}_{number}"
    taken.add(as_argument(unused))
    return unused


def _on_plain_tensors(
    serve: Callable[..., object], signature: Any, arguments: list[list[tf.TensorSpec]]
) -> tf.types.experimental.ConcreteFunction:
    def flat(*tensors: tf.Tensor) -> object:
        remaining = iter(tensors)
        inputs = [
            tf.nest.pack_sequence_as(spec, [next(remaining) for _ in parts], expand_composites=True)
            for spec, parts in zip(keras.tree.flatten(signature), arguments, strict=True)
        ]
        return serve(*keras.tree.pack_sequence_as(signature, inputs))

    specs = [part for parts in arguments for part in parts]
    return tf.function(flat, autograph=False).get_concrete_function(*specs)


def _dense(tensor: TfTensor) -> tf.Tensor:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor
    return tf.ensure_shape(tf.sparse.to_dense(tensor), tensor.shape)
