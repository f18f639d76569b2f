"""What a `FeatureSpace` knows of its label, and the methods that use it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, cast

import keras
import numpy as np

from kprep.columns.features import named_columns
from kprep.layers.core import stored
from kprep.layers.core.cross_fitting import cross_fit, cross_fitted_within, cross_fitting_for
from kprep.layers.core.tensors import deliver
from kprep.plan import Features, Value
from kprep.stats.labels import Class, Label

if TYPE_CHECKING:
    from kprep.layers.feature_space.embeddings import Embeddings


@dataclass
class AboutLabel:
    """The label, and what `from_data` found.

    Attributes:
        reasons: By feature, why it was chosen.
        left_out: By column, why it has no feature.
        leaks: By column that gives the label away, the share of its variance that it explains.
    """

    label: Label | None = None
    reasons: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    leaks: dict[str, float] = field(default_factory=dict)

    def to_text(self) -> str | None:
        if self.label is None:
            return None
        return stored.json_text([self.label.as_dict(), self.reasons, self.left_out, self.leaks])

    @classmethod
    def from_text(cls, text: str | None, owner: str) -> Self:
        if text is None:
            return cls()
        with stored.reading(owner):
            label, *texts, leaks = stored.from_json_text(text, owner)
            reasons, left_out = ({name: str(x) for name, x in part.items()} for part in texts)
            shares = {name: float(share) for name, share in leaks.items()}
            return cls(Label.from_dict(label), reasons, left_out, shares)


class LabelMethods:
    """The methods of `FeatureSpace` that concern its label."""

    about_label: AboutLabel
    embedded: "Embeddings"
    owner: str
    plan: Features

    @property
    def classes(self) -> list[Class] | None:
        """The label's classes in sorted order, or None if it is a real number or there is none.

        `kprep.Model.fit` turns string labels into their positions in this list.
        """
        label = self.about_label.label
        return None if label is None or label.classes is None else list(label.classes)

    @property
    def training_columns(self) -> list[str]:
        """Those that `fit` reads from files, beside the inputs."""
        label = self.about_label.label
        return [] if label is None or label.name is None else [label.name]

    def decode_predictions(self, predictions: Any, from_logits: bool = False) -> np.ndarray:
        """The likeliest class for each row of a model's predictions.

        Args:
            predictions: A column for each class, or for two classes just that of the second.
            from_logits: Whether a single column holds logits, and not probabilities.

        >>> table = {"age": [20, 30, 40], "pet": ["cat", "dog", "cat"]}
        >>> space = kprep.FeatureSpace({"age": "float_normalized"})
        >>> space.adapt(table, label="pet")
        >>> space.decode_predictions([[0.9], [0.2]]).tolist()
        ['dog', 'cat']
        """
        classes, owner = self.classes, self.owner
        if classes is None:
            raise ValueError(f"{owner} knows no classes. Adapt it with a label that has some.")
        scores = np.asarray(keras.ops.convert_to_numpy(predictions), np.float64)
        scores = scores[:, None] if scores.ndim == 1 else scores
        widths = (1, 2) if len(classes) == 2 else (len(classes),)
        if scores.ndim != 2 or scores.shape[1] not in widths or np.isnan(scores).any():
            raise ValueError(
                f"{owner} got predictions of shape {scores.shape}, or with NaN, for "
                f"{len(classes)} classes. Pass a number for each row and class."
            )
        names = np.array(classes, object if isinstance(classes[0], str) else None)
        if scores.shape[1] == len(classes):
            return names[scores.argmax(1)]
        if not from_logits and ((scores < 0) | (scores > 1)).any():
            raise ValueError(f"{owner} got predictions outside [0, 1]. Pass from_logits=True.")
        return names[(scores[:, 0] > (0 if from_logits else 0.5)).astype(np.int64)]

    def cross_fit(self, table: Any, labels: Any = None) -> Value:
        """As a call, for rows to train on: target encodings come from the other rows' labels.

        `kprep.Model.fit` does this by itself.

        Args:
            table: Rows in memory.
            labels: One for each row. Not needed if the table has the column that `adapt` read.
        """
        columns = named_columns(table, self.owner) or {}
        embedded = self.embedded
        if not embedded.parts:
            return deliver(cross_fit(self.plan, table, columns, labels, self.owner))
        executor = cross_fitting_for(
            lambda executor: [executor.run(part.plan, table) for part in embedded.parts],
            columns,
            labels,
            self.owner,
        )
        result = embedded.run(table, None, executor)
        if not embedded.has_history:
            return result
        return embedded.masked(*cast("tuple[dict[str, Value], ...]", result))

    @property
    def warns_in_training(self) -> bool:
        return self.about_label.label is not None

    def warn_of_plain_training(self) -> None:
        for layer in cross_fitted_within(self)[:1]:
            layer.warn_of_plain_training()

    def warn_of_mapping(self) -> None:
        for layer in cross_fitted_within(self)[:1]:
            layer.warn_of_mapping()
