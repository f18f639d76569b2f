"""`TargetEncoding`."""

import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from kprep.columns import Array, Column, Shape, as_table
from kprep.columns.features import take_rows
from kprep.columns.layout import dense_if_even
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.ops import ops_for, to_engine
from kprep.kernel.value_index import ValueIndex
from kprep.layers.core import stored, stored_numbering
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.cross_fitting import CrossFitted, cross_fit
from kprep.layers.core.numbers import NumberLayer
from kprep.layers.core.tensors import Symbolic, deliver
from kprep.plan import Reads, Value
from kprep.shims import Tensor, to_column
from kprep.stats.groups import Coded, Numbering
from kprep.stats.label_means import LabelMeans, Resolution, resolutions_for
from kprep.stats.label_sums import smoothed
from kprep.stats.labels import TARGET_TYPES, Label

_PROBES = 64


@dataclass
class _Known:
    """A plain object, so that Keras neither tracks nor saves what it holds.

    Attributes:
        awaits_cross_fitting: It was adapted in this process, and has not been cross-fitted since.
    """

    index: ValueIndex
    label: Label | None = None
    dtypes: tuple[str, ...] = ()
    held_width: int | None = None
    has_warned: bool = False
    awaits_cross_fitting: bool = False


@register
class TargetEncoding(Adaptable, NumberLayer, CrossFitted):
    """Replaces a value with the mean label of the rows that had it.

    A value seen n times gives `(n * mean + smooth * prior) / (n + smooth)`, where the prior is the
    mean of all labels. An unseen value gets the prior. Missing is a value, and the empty string
    counts as missing. Adapted to a tuple or a table of columns, it encodes their combinations,
    and finds a later table's columns by name.

    The output has one column for a real label or for two classes (the share of the greater), and
    otherwise one for each class, in sorted order.

    A row's own label is in its mean, so a model must not train on what a call gives for the rows
    that `adapt` saw. `kprep.Model.fit` sees to that by itself. For any other loop use `cross_fit`.

    Args:
        smooth: A number of rows. "auto" is the variance of the value's labels over that of all
            labels, as in scikit-learn.
        target_type: "binary", "multiclass" or "continuous". With "auto", strings are classes, and
            so are whole numbers with up to 32 distinct values.
        num_folds: In training, a row gets its mean from the other folds. None turns that off, for
            a layer that was adapted to other rows than those it trains on.
        time: The name of a column of the table that `fit` is given. A training row then gets its
            mean from the rows with earlier times, in place of other folds.
        resolution: Rounds numbers down to a multiple of this first, and times in seconds. For
            several columns, one number or None for each.
        standardize: Whether to measure the result from the prior, in standard deviations of the
            label, which suits a neural network.

    >>> layer = kprep.TargetEncoding(smooth=1)
    >>> layer.adapt(["a", "a", "a", "b"], labels=[1, 1, 0, 0])
    >>> keras.ops.convert_to_numpy(layer(["a", "b", "new"])).tolist()
    [[0.625], [0.25], [0.5]]
    """

    encoding_name = "target"
    stored_forms: ClassVar[stored.Forms] = {
        **stored_numbering.FORMS,
        "encodings": ("float64", 2),
        "about": ("uint8", 1),
    }

    def __init__(
        self,
        smooth: float | str = "auto",
        *,
        target_type: str = "auto",
        num_folds: int | None = 5,
        time: str | None = None,
        resolution: float | Sequence[float | None] | None = None,
        standardize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = self.owner
        is_rows = isinstance(smooth, numbers.Real) and 0 <= smooth < math.inf
        if not is_rows and smooth != "auto":
            raise ValueError(f'{owner} got smooth={smooth!r}. Pass "auto", or 0 or more rows.')
        check_choice(owner, "target_type", target_type, TARGET_TYPES)
        if num_folds is not None and checked_size(owner, "num_folds", num_folds) < 2:
            raise ValueError(f"{owner} got num_folds={num_folds}. Pass 2 or more, or None.")
        if time is not None and (not isinstance(time, str) or num_folds is None):
            raise ValueError(
                f"{owner} got time={time!r} with num_folds={num_folds}. Pass the name of a column, "
                "and leave num_folds as it is."
            )
        self.smooth = float(smooth) if is_rows else smooth
        self.target_type, self.time, self.standardize = target_type, time, bool(standardize)
        self.num_folds = None if num_folds is None else int(num_folds)
        self.resolution = _checked_resolution(resolution, owner)
        # How many columns it takes is learned too.
        self.reads = Reads(one_a_row=True, several=True)
        self._known = _Known(ValueIndex(self.traced_state))

    @property
    def label(self) -> Label:
        if self._known.label is None:
            raise ValueError(f"{self.owner} has learned nothing yet. Call adapt(x, labels) first.")
        return self._known.label

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.label.width

    @property
    def input_dtypes(self) -> tuple[str, ...]:
        """That of each column, or none before `adapt`."""
        return self._known.dtypes

    @property
    def training_columns(self) -> list[str]:
        """Those that `fit` reads from files, beside the inputs."""
        return [] if self.time is None else [self.time]

    @property
    def index_size(self) -> int:
        return self._known.index.numbering.size

    def adapt(  # type: ignore[override]
        self, data: Any, labels: Any = None, steps: int | None = None, *, verbose: int = 1
    ) -> None:
        """Learns in one pass, in place of what was learned before. Rows with no label are skipped.

        Args:
            data: A column, or a tuple or a table of the columns to cross; or a stream of `(x, y)`
                batches of those.
            labels: One for each row of data in memory, or the name of a table's column.
            steps: The most batches to read.
            verbose: 0 for no progress bar. Otherwise one appears after a second.
        """
        self.adapt_with_labels(data, labels, steps, verbose)

    def read_batch(self, batch: Value, vector: VectorMeaning) -> list[Column] | dict[Any, Column]:
        table = batch if isinstance(batch, Mapping) else as_table(batch)
        if table is not None:
            return {name: to_column(table[name], self.owner) for name in table}
        is_several = isinstance(batch, tuple) and bool(batch) and all(map(_has_rows, batch))
        parts = cast("tuple[Value, ...]", batch) if is_several else (batch,)
        return [to_column(part, self.owner) for part in parts]

    def new_state(self) -> LabelMeans:
        return LabelMeans(self.resolution, self.target_type, self.owner)

    def prepare(self, state: LabelMeans) -> Callable[[], None]:
        label = state.label()
        if self._known.held_width not in (None, label.width):
            raise ValueError(
                f"{self.owner} gives a model {self._known.held_width} columns, and these labels "
                f"need {label.width}. Make a new layer for them."
            )
        numbering, sums = state.sums(label)
        means = smoothed(sums, sums.sum(0), self.smooth)
        about = stored.json_text({"label": label.as_dict(), "dtypes": state.dtypes(numbering)})
        arrays = stored_numbering.to_arrays(numbering) | {
            "encodings": self._scaled(means, label),
            "about": np.frombuffer(about.encode(), np.uint8),
        }

        def take_on() -> None:
            self._take_on(arrays, numbering, label, state.dtypes(numbering))
            self._known.awaits_cross_fitting = True

        return take_on

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        numbering = stored_numbering.from_arrays(arrays, self.owner)
        with stored.reading(self.owner):
            about = stored.from_json_text(arrays["about"].tobytes().decode(), self.owner)
            label, dtypes = Label.from_dict(about["label"]), about["dtypes"]
        fits = arrays["encodings"].shape == (numbering.size, label.width)
        if not fits or len(dtypes) != len(numbering.tokens):
            raise stored.damaged(self.owner, "its encodings do not fit its values and its label")
        self._take_on(arrays, numbering, label, dtypes)

    def _take_on(
        self,
        arrays: dict[str, np.ndarray],
        numbering: Numbering,
        label: Label,
        dtypes: Sequence[str],
    ) -> None:
        known = self._known
        known.label, known.dtypes, known.awaits_cross_fitting = label, tuple(dtypes), False
        known.index.assign(numbering)
        self.reads = Reads(dtype=dtypes[0], one_a_row=True, several=len(dtypes) > 1)
        super().restore(arrays)

    def _scaled(self, means: np.ndarray, label: Label) -> np.ndarray:
        return means / label.scales if self.standardize else means + label.means

    def encodings_from(self, sums: np.ndarray, overall: np.ndarray) -> np.ndarray:
        self._known.awaits_cross_fitting = False
        return self._scaled(smoothed(sums, overall, self.smooth), self.label)

    def adapted_encodings(self) -> np.ndarray:
        return self.learned_arrays()["encodings"]

    def split_inputs(self, inputs: Value) -> list[Value]:
        _ = self.label
        table = inputs if isinstance(inputs, Mapping) else as_table(inputs)
        if table is None:
            parts = super().split_inputs(inputs)
        else:
            parts = [table[name] for name in self.origin.in_order(list(table), self.owner)]
        if len(parts) != len(self.input_dtypes):
            raise ValueError(
                f"{self.owner} got {len(parts)} columns, but was adapted to "
                f"{len(self.input_dtypes)}. Pass the same ones, in the same order."
            )
        return parts

    def find(self, columns: Sequence[Column]) -> tuple[Array, Array | None]:
        """As `ValueIndex.ids`."""
        columns = [dense_if_even(x) if x.splits else x for x in columns]
        steps = resolutions_for(self.resolution, len(columns), self.owner)
        return self._known.index.ids(columns, steps)

    def find_groups(self, groups: Sequence[Coded]) -> np.ndarray:
        """The ids of rows whose values a `LabelMeans` has read, and rounded."""
        columns = [take_rows(x.token_column(self.owner), x.codes) for x in groups]
        return np.asarray(
            self._known.index.ids(list(map(to_engine, columns)), [None] * len(groups))[0]
        )

    def rule_on_columns(self, *columns: Column) -> Column:
        ids, broken = self.find(columns)
        ops = ops_for(ids)
        encodings = self.traced_state.array_for(ids, "encodings", self.adapted_encodings)
        result = ops.gather(encodings, ids)
        if broken is not None:
            result = ops.where(broken[:, None], np.float64("nan"), result)
        # A variable of any size hides the width from a graph.
        return Column(ops.reshape(result, [ops.shape(ids)[0], self.width]), columns[0].owner)

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return (shapes[0][0] if shapes[0] else 1, self.width)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        self._known.held_width = self.width
        return super().output_spec_for(inputs)

    def cross_fit(self, x: Any, labels: Any, times: Any = None) -> Tensor:
        """The encodings to train on: each row's comes from the labels of other rows of `x`.

        Args:
            labels: One for each row.
            times: One for each row, if the layer has a `time`.
        """
        columns = {} if self.time is None or times is None else {self.time: times}
        return deliver(cross_fit(self.plan, x, columns, labels, self.owner))

    @property
    def warns_in_training(self) -> bool:
        return self.num_folds is not None and not self._known.has_warned

    def warn_of_plain_training(self) -> None:
        if self.warns_in_training:
            self._known.has_warned = True
            warnings.warn(
                f"{self.owner} is training where kprep cannot cross-fit it, so a row that adapt "
                "saw gets its own label, and the model will overfit. Train with kprep.Model.fit, "
                "or on what cross_fit gives. If adapt saw other rows, pass num_folds=None.",
                stacklevel=2,
            )

    def warn_of_mapping(self) -> None:
        if self.warns_in_training and self._known.awaits_cross_fitting:
            self._known.awaits_cross_fitting = False
            warnings.warn(
                f"{self.owner} is not cross-fitted in Dataset.map, so a row that adapt saw gets "
                "its own label. To train, pass the raw dataset to kprep.Model.fit. If adapt saw "
                "other rows, pass num_folds=None.",
                stacklevel=2,
            )

    def report_state(self) -> LabelMeans:
        return LabelMeans(self.resolution, owner=self.owner, needs_labels=False)

    def column_names(self) -> Sequence[object]:
        return (self.label.classes or ()) if self.width > 1 else ()

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        all_tokens = self._known.index.numbering.tokens
        steps = resolutions_for(self.resolution, len(all_tokens), self.owner)
        usual = [
            token if step is None else token * step
            for tokens, step in zip(all_tokens, steps, strict=True)
            for token in tokens[:_PROBES].to_pylist()
        ]
        return usual, () if self.resolution is None else usual

    def needs_64_bits(self) -> bool:
        all_tokens = self._known.index.numbering.tokens
        steps = resolutions_for(self.resolution, len(all_tokens), self.owner)
        return any(
            dtype == "int64" and np.abs(x.to_numpy() * float(step or 1)).max(initial=0) >= 2**31
            for x, step, dtype in zip(all_tokens, steps, self.input_dtypes, strict=True)
        )

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), ["a", "b", None, "a", "é"], [1, 0, 1, 0, 1]),
            Example(cls(2, standardize=True), [7, -3, 7, 10**6], [0.5, 2.0, 4.25, -1.0]),
            Example(cls(1), ([1, 1, 2, 1], [5, 6, 5, 5]), ["x", "y", "z", "y"]),
            Example(cls(1, resolution=0.5), [0.25, 0.375, None, -4.0], [True, False, True, True]),
        ]

    def get_config(self) -> Config:
        names = ("smooth", "target_type", "num_folds", "time", "standardize")
        given = self.resolution
        resolution = list(given) if isinstance(given, tuple) else given
        own = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **own, "resolution": resolution}


def _has_rows(x: Any) -> bool:
    return hasattr(x, "__len__") and not isinstance(x, str | bytes)


def _checked_resolution(given: Any, owner: str) -> Resolution:
    is_each = isinstance(given, list | tuple)
    steps = given if is_each else [given]
    if not all(
        x is None or (isinstance(x, numbers.Real) and 0 < float(x) < math.inf) for x in steps
    ):
        raise ValueError(
            f"{owner} got resolution={given!r}. Pass a number above 0, or for several columns a "
            "list with a number or None for each."
        )
    steps = tuple(None if x is None else float(x) for x in steps)
    return steps if is_each else steps[0]
