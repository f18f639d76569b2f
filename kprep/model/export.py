"""A SavedModel of both halves of a model, which takes raw input."""

import os
import tempfile
from typing import Any

import keras
import tensorflow as tf

from kprep.columns.features import FeatureSpec
from kprep.model.preprocess import Preprocess
from kprep.shims import from_column


def write_saved_model(
    preprocess: Preprocess, core: Any, path: Any, input_signature: Any, verbose: Any, **options: Any
) -> None:
    signature = input_signature or [preprocess.pack_inputs(list(map(_spec_of, preprocess.specs)))]
    is_native = keras.backend.backend() == "tensorflow"
    with tempfile.TemporaryDirectory() as folder:
        module = tf.Module()
        if is_native:
            run_core = core
        else:
            # Only Keras can turn jax's or torch's half into TensorFlow, and only as a file.
            dense = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), core.input)
            core.export(folder, verbose=False, input_signature=[dense], **options)
            module.core = tf.saved_model.load(folder)
            run_core = module.core.serve

        def serve(inputs: Any) -> Any:
            tensors = [
                from_column(c, "tensorflow") for c in preprocess.encode(preprocess.read(inputs))
            ]
            if not is_native:
                tensors = [_dense(tensor) for tensor in tensors]
            return run_core(preprocess.pack(tensors))

        module.serve = tf.function(serve, input_signature=signature, autograph=False)
        traced = module.serve.get_concrete_function()
        # Tracing has made the layers' tables and variables, which the file must hold too.
        module.used_variables = list(traced.variables)
        module.tables = [
            layer.traced_state for layer in preprocess.layers if hasattr(layer, "traced_state")
        ]
        # jax's half has gradients that cannot be saved twice, and serving needs none.
        no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        signatures = {"serve": traced, "serving_default": traced}
        tf.saved_model.save(module, os.fspath(path), signatures, no_gradients)
    if verbose or verbose is None:
        print(f"Saved to {path}. Its `serve` takes {signature[0]}.")


def _spec_of(spec: FeatureSpec) -> Any:
    shape = (None, *spec.shape)
    if spec.shape == (None,):
        return tf.RaggedTensorSpec(shape, spec.dtype, ragged_rank=1)
    return tf.TensorSpec(shape, spec.dtype, spec.name)


def _dense(tensor: Any) -> tf.Tensor:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor
    return tf.ensure_shape(tf.sparse.to_dense(tensor), tensor.shape)
