"""Compiles a grown copy as its model was, and carries the optimizer's state over."""

import collections
from collections.abc import Iterator

import keras
import numpy as np
from keras import optimizers

from kprep.model.parts import parts_of
from kprep.model.row_updates.optimizer import slot_prefix
from kprep.model.row_updates.rules import Optimizer

# Their state only sums up past gradients, so a new row starts it afresh and learns at full speed.
# Others, such as Ftrl, hold the weights in theirs, and a new row takes its source's.
_START_AFRESH = (
    optimizers.SGD,
    optimizers.Adagrad,
    optimizers.Adadelta,
    optimizers.Adam,
    optimizers.Adamax,
    optimizers.Lamb,
    optimizers.Lion,
    optimizers.Nadam,
    optimizers.RMSprop,
)


def compile_like(model: keras.Model, copy: keras.Model, rows: dict[int, np.ndarray]) -> None:
    """`rows` gives the old row for each row of a grown weight, by that weight's `id`."""
    options = parts_of(model).compile_options
    if options is None:
        return
    old = model.optimizer
    changes = {
        "optimizer": None if old is None else _made_like(old),
        "auto_scale_loss": False,
        # A metric holds a running total, which two models must not share.
        **{name: _with_new_metrics(options[name]) for name in ("metrics", "weighted_metrics")},
    }
    copy.compile(**options | changes)
    if old is None or not old.built:
        return
    copy.optimizer.build(copy.trainable_variables)
    for before, after in zip(_within(old), _within(copy.optimizer), strict=True):
        _copy_state(before, after, copy.trainable_variables, rows)


def _made_like(thing: keras.Optimizer | keras.Metric) -> keras.Optimizer | keras.Metric:
    try:
        return type(thing).from_config(thing.get_config())
    except (NotImplementedError, TypeError, ValueError) as error:
        raise TypeError(
            f"extend cannot copy {type(thing).__name__} {thing.name!r} from its config. Register "
            "the functions and classes in that with keras.saving.register_keras_serializable."
        ) from error


def _with_new_metrics(metrics: object) -> object:
    def new(metric: object) -> object:
        return _made_like(metric) if isinstance(metric, keras.metrics.Metric) else metric

    return keras.tree.map_structure(new, metrics)


def _held_by(optimizer: Optimizer) -> list[Optimizer]:
    named = (getattr(optimizer, name, None) for name in ("inner_optimizer", "embedding_optimizer"))
    return [*filter(None, named), *getattr(optimizer, "optimizers", ())]


def _within(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    for inner in _held_by(optimizer):
        yield from _within(inner)


def _own_variables(optimizer: Optimizer) -> list[keras.Variable]:
    others = {id(variable) for inner in _held_by(optimizer) for variable in inner.variables}
    return [variable for variable in optimizer.variables if id(variable) not in others]


def _copy_state(
    old: Optimizer, new: Optimizer, weights: list[keras.Variable], rows: dict[int, np.ndarray]
) -> None:
    before, after = _own_variables(old), _own_variables(new)
    if len(before) != len(after):
        raise ValueError(
            f"extend cannot keep the state of {type(old).__name__}, which was built for other "
            "weights than the model trains now. Compile the model again first."
        )
    for slot, copy, weight in zip(before, after, _weights_of(after, weights), strict=True):
        sources, values = rows.get(id(weight)), slot.numpy()
        if weight is not None and sources is not None and copy.shape == weight.shape:
            values = values[sources]
            if isinstance(old, _START_AFRESH) and not copy.name.endswith("_average"):
                is_new = _is_new(sources)
                values[is_new] = copy.numpy()[is_new]
        if tuple(copy.shape) != values.shape:
            raise ValueError(
                f"extend cannot add rows to {slot.name!r} in the state of {type(old).__name__}. "
                "Compile the model with another optimizer first."
            )
        copy.assign(values)


def _weights_of(
    slots: list[keras.Variable], weights: list[keras.Variable]
) -> Iterator[keras.Variable | None]:
    """The weight that each is named after, or None. Those of one name are in the same order."""
    named = collections.defaultdict(list)
    for weight in weights:
        named[slot_prefix(weight), weight.shape].append(weight)
    turns: collections.Counter[object] = collections.Counter()
    for slot in slots:
        cuts = (at + 1 for at in reversed(range(len(slot.name))) if slot.name[at] == "_")
        alike = next(filter(None, (named.get((slot.name[:at], slot.shape)) for at in cuts)), [None])
        yield alike[turns[slot.name, slot.shape] % len(alike)]
        turns[slot.name, slot.shape] += 1


def _is_new(sources: np.ndarray) -> np.ndarray:
    """An old row comes ahead of the new ones that start from it."""
    is_new = np.ones(len(sources), bool)
    is_new[np.unique(sources, return_index=True)[1]] = False
    return is_new
