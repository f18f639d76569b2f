"""String labels, as the positions of the classes that a model's layers were adapted to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kprep.columns import Column
from kprep.columns.strings import as_text, object_array
from kprep.layers import FeatureSpace, TargetEncoding
from kprep.layers.feature_space.parts import SpacePart
from kprep.model.preprocess import Preprocess
from kprep.shims.numpy import known_values
from kprep.stats.labels import Label, Labels


def string_labels(preprocess: Preprocess) -> list[Label]:
    """Those with string classes that the model's layers know."""
    labels = [
        layer.label if isinstance(layer, TargetEncoding) else layer.about_label.label
        for layer in preprocess.layers
        if isinstance(layer, FeatureSpace | SpacePart | TargetEncoding)
    ]
    return [label for label in labels if label is not None and label.has_string_classes]


def class_positions(column: Column, preprocess: Preprocess) -> Column:
    """Strings as the positions of their classes, if the model knows any."""
    known = string_labels(preprocess)
    if not known or column.shape[1:] not in ((), (1,)):
        return column
    labels = Labels(column)
    if labels.kept is not None:
        raise ValueError(f"{column.owner} got a missing value. Drop such rows, or fill them.")
    for label in known[::-1]:
        ids = label.class_ids(labels.present)
        if (ids >= 0).all():
            return Column(ids.astype(np.int32).reshape(column.values.shape), column.owner)
    stray = as_text(known_values(labels.present.values)[ids < 0][0])
    raise ValueError(
        f"{column.owner} got {stray!r}, which is none of the classes that adapt saw: "
        f"{(label.classes or [])[:20]}. Drop such rows, or adapt to rows of every class."
    )


def by_class_position(class_weight: Any, preprocess: Preprocess) -> Any:
    """Weights that are given by the names of string classes, by their positions."""
    is_named = isinstance(class_weight, Mapping) and all(isinstance(x, str) for x in class_weight)
    if not is_named or not string_labels(preprocess):
        return class_weight
    names = Column(object_array(list(class_weight)), f"{preprocess.owner}, class_weight,")
    positions = class_positions(names, preprocess).values.tolist()
    return dict(zip(positions, class_weight.values(), strict=True))
