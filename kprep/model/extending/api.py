"""`extend`."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from kprep.columns import Column
from kprep.layers import FeatureSpace
from kprep.layers.core.base import layers_within
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.model.extending.copying import grown_copy
from kprep.model.extending.following import changes_for
from kprep.model.extending.new_tokens import find_new_tokens
from kprep.model.extending.training_state import compile_like
from kprep.model.parts import HasHalves, parts_of
from kprep.model.recording import Nest, symbolic_ends
from kprep.model.row_updates.tables import all_layers


def extend(
    model: keras.Model,
    table: Any,
    *,
    skip: Iterable[str] = (),
    exact: bool = True,
    verbose: int = 1,
) -> keras.Model:
    """Gives a copy of `model` whose vocabularies have grown by the new tokens in `table`.

    Old ids, weights and optimizer state are kept, and the copy is compiled as `model` was. A new
    token starts from the row that it had as an unknown one, so the copy predicts as `model` does
    until it is trained. `model` stays as it is.

    Args:
        model: A `kprep.Model` or `kprep.Sequential`.
        table: The model's raw input, in memory, in files or as a stream. It is read once, and
            each lookup takes what its `min_frequency` and `max_tokens` allow.
        skip: The names of features or lookup layers to leave as they are.
        exact: With False, a vocabulary grows even where a cross or a multi-hot list then changes
            the predictions for rows with new tokens.
        verbose: 0 for no progress bar. Otherwise one appears after a second.

    Raises:
        ValueError: If new tokens reach a layer that would then give other results.

    >>> lookup = kprep.StringLookup(vocabulary=["Oslo"], name="city")
    >>> model = kprep.Sequential([lookup, keras.layers.Embedding(2, 4)])
    >>> before = model.predict(["Rome"], verbose=0)
    >>> grown = kprep.extend(model, ["Oslo", "Rome"])
    >>> grown.get_layer("city").get_vocabulary()
    ['[UNK]', 'Oslo', 'Rome']
    >>> np.array_equal(grown.predict(["Rome"], verbose=0), before)
    True
    """
    if not isinstance(model, HasHalves):
        raise TypeError(
            f"extend got {model!r}. Pass a kprep.Model or kprep.Sequential, such as "
            "kprep.Model(model.input, model.output)."
        )
    preprocess, _ = model.halves()
    labels = _lookups_to_grow(model, [skip] if isinstance(skip, str) else list(skip))
    on_host = set(map(id, preprocess.layers))
    if strays := [label for key, label in labels.items() if key not in on_host]:
        raise ValueError(
            f"extend cannot see what reaches {strays}, as Keras's layers run ahead of them or "
            f"hold them. Put them first in the model, or pass skip={strays}."
        )
    growths, sample = find_new_tokens(preprocess, labels, table, verbose)
    changes = changes_for(*_ends_of(model), growths, exact)
    copy, rows = grown_copy(model, growths, changes)
    if changes.is_exact:
        _check_predictions(model, copy, sample)
    compile_like(model, copy, rows)
    return copy


def _lookups_to_grow(model: keras.Model, skip: list[str]) -> dict[int, str]:
    """A name for each by its `id`: that of its feature, or else its own."""
    layers = all_layers(model)
    names = {id(x): [x.name] for x in layers if isinstance(x, LookupLayer) and not x.invert}
    for space in (layer for layer in layers if isinstance(layer, FeatureSpace)):
        for feature, preprocessor in space.preprocessors.items():
            for layer in layers_within(preprocessor):
                names.get(id(layer), []).insert(-1, feature)
    if not names:
        raise ValueError(
            f"extend got Model {model.name!r}, which has no vocabulary to grow. That takes "
            "kprep's StringLookup, IntegerLookup or TextVectorization, or a feature made of one."
        )
    if unknown := [name for name in skip if not any(name in own for own in names.values())]:
        raise ValueError(
            f"extend got skip={unknown}, but the vocabularies of Model {model.name!r} are "
            f"{[own[0] for own in names.values()]}."
        )
    return {key: own[0] for key, own in names.items() if set(own).isdisjoint(skip)}


def _ends_of(model: keras.Model) -> tuple[Nest, Nest]:
    ends = symbolic_ends(model)
    if ends is not None:
        return ends
    outputs = inputs = parts_of(model).inputs
    if inputs is None:
        outputs = inputs = model.layers[0].get_inputs()
    for layer in model.layers:
        outputs = layer(outputs)
    return inputs, outputs


def _check_predictions(model: keras.Model, copy: keras.Model, sample: list[Column]) -> None:
    """A custom layer may hold more than its config and weights, which only a run can show."""
    x = model.halves()[0].pack_inputs(sample)
    # So that neither model's seeds or stateful layers move on.
    with keras.StatelessScope():
        outputs = [keras.tree.flatten(one(x, training=False)) for one in (model, copy)]
    is_half = any("16" in layer.dtype_policy.name for layer in all_layers(model))
    tolerance = 5e-2 if is_half else 1e-3
    for pair in zip(*outputs, strict=True):
        before, after = (keras.ops.convert_to_numpy(one).astype("float64") for one in pair)
        size = np.abs(before[np.isfinite(before)]).max(initial=1e-2)
        if not np.allclose(before, after, rtol=0, atol=tolerance * size, equal_nan=True):
            raise ValueError(
                f"extend made a copy of Model {model.name!r} whose predictions differ by up to "
                f"{np.nanmax(np.abs(before - after)):.3g}. Check that each custom layer's config "
                "and weights hold all of its state."
            )
