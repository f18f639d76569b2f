"""`FeatureSpace.from_data` with a label: one pass for a sample to choose by, and one to adapt."""

import copy
import itertools
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from kprep.columns import read_column
from kprep.columns.features import FeatureSpec, named_columns, read_features
from kprep.data import file_inputs
from kprep.data.batches import batches_of, is_stream
from kprep.layers.core.adaptable import with_progress
from kprep.layers.core.labelled import check_labels_suit, split_labels
from kprep.layers.feature_space.arguments import added_features
from kprep.layers.feature_space.each_column import EachColumn
from kprep.layers.feature_space.evidence import Evidence
from kprep.layers.feature_space.features import Cross, Feature
from kprep.layers.feature_space.recipe import Pick, Recipe
from kprep.layers.feature_space.sampled_columns import SampledColumn, parsed, sampled_column
from kprep.layers.feature_space.sampling import OWNER, SAMPLE_ROWS, Sample
from kprep.shims import to_column
from kprep.stats.label_means import LabelMeans
from kprep.stats.label_signal import Residuals
from kprep.stats.labels import Labels
from kprep.stats.table import LATER, TableState

# The search for crosses looks at no more classes than these, the commonest.
_MOST_SEARCHED_CLASSES = 4

Labelled = tuple[object, Labels]


def space_for_label(
    new_space: Callable[..., keras.Layer],
    table: Any,
    label: Any,
    overrides: Mapping[str, Feature | str | None],
    crosses: Sequence[Cross | Sequence[str]],
    time: str | None,
    may_embed: bool,
    verbose: int,
) -> keras.Layer:
    """`new_space` makes a space of features and crosses."""
    given = {name: value for name, value in overrides.items() if value is not None}
    added = added_features(given)
    specs = [x for k, one in given.items() if isinstance(one, Feature) for x in one.specs(k)]
    name = label if isinstance(label, str) else None
    table = file_inputs.for_survey(table, specs, overrides.keys() - given.keys() - {name})
    skipped = {*file_inputs.saved_index(table), *overrides} - set(added)
    sample = Sample(skipped)
    batches = _sampled(sample, table, label, verbose)
    strays = [key for key in overrides if key not in (*sample.names, *added, name)]
    if name in given or strays or time not in (None, *sample.names):
        raise ValueError(
            f"{OWNER} got overrides or a time for {strays or [name if name in given else time]}. "
            f"The columns beside the label are {sample.names}."
        )

    recipe = _recipe(sample, crosses, time, may_embed)
    picks = _named(recipe.picks, taken={*sample.names, *given})
    features: dict[str, Feature | str] = {key: _whole_feature(x) for key, x in picks.items()}
    reasons = {key: _reason(key, pick) for key, pick in picks.items()}
    for survey in sample.surveys.values():
        features |= survey.choices()[0]
    reasons |= dict.fromkeys(sample.surveys, "a list or a duration, encoded as with no label")
    features, reasons = features | given, reasons | dict.fromkeys(given, "given in overrides")
    if not features:
        raise ValueError(f"{OWNER} found no column to learn from: {recipe.left_out}. Add some.")
    places = {key: place for place, key in enumerate(sample.names)}
    firsts = {key: pick.columns[0].name for key, pick in picks.items() if len(pick.columns) == 1}
    order = sorted(features, key=lambda key: places.get(firsts.get(key) or key, len(places)))
    hashed = [cross for cross in crosses if isinstance(cross, Cross)]
    space = new_space({key: features[key] for key in order}, crosses=hashed)
    space.learn_from(_gathered(space, picks, batches))
    about = space.about_label
    about.reasons = {key: reasons[key] for key in order}
    about.left_out, about.leaks = recipe.left_out, recipe.leaks
    return space


def _labelled_batches(table: Any, label: Any, verbose: int) -> Iterator[Labelled]:
    columns = file_inputs.all_columns(table)
    batches = batches_of(table, None, OWNER, columns=columns, keeps_labels=True)
    for batch in with_progress(batches, verbose):
        x, labels = split_labels(batch, label, OWNER)
        assert labels is not None
        yield x, labels


def _sampled(sample: Sample, table: Any, label: Any, verbose: int) -> Iterable[Labelled]:
    """Fills the sample, and gives every batch for the pass that adapts."""
    check_labels_suit(table, label, OWNER)
    batches = _labelled_batches(table, label, verbose)
    if not is_stream(table):
        ((x, labels),) = batches
        read = sample.update(x, labels)
        return [(ChainMap(read, named_columns(x, OWNER)), labels)]  # type: ignore[arg-type]
    if not isinstance(table, Iterator | pa.RecordBatchReader):
        for x, labels in batches:
            sample.update(x, labels)
        return _labelled_batches(table, label, verbose)
    # What cannot be read again is judged by its first rows. They are copied, as a generator may
    # reuse its arrays.
    first = []
    for x, labels in batches:
        first.append((copy.deepcopy(dict(named_columns(x, OWNER) or {})), copy.deepcopy(labels)))
        sample.update(*first[-1])
        if sample.rows >= SAMPLE_ROWS:
            break
    return itertools.chain(first, batches)


def _recipe(
    sample: Sample, crosses: Sequence[Cross | Sequence[str]], time: str | None, may_embed: bool
) -> Recipe:
    arrays, labels = sample.arrays()
    read = {k: sampled_column(k, x, k in sample.categorical) for k, x in arrays.items()}
    columns = {name: column for name, column in read.items() if column is not None}
    evidence = Evidence(*_to_explain(labels), list(columns.values()))
    recipe = Recipe(evidence, sample.rows, time, may_embed)
    if empty := [name for name in read if name not in columns]:
        warnings.warn(f"{OWNER} leaves out {empty}, which hold no values.", stacklevel=4)
        recipe.left_out |= dict.fromkeys(empty, "it holds no values")
    hashed = {name for cross in crosses if isinstance(cross, Cross) for name in cross.feature_names}
    for column in columns.values():
        recipe.add(column, needs_ids=column.name in hashed)
    recipe.add_date_differences(list(columns.values()))
    for names in (cross for cross in crosses if not isinstance(cross, Cross)):
        if isinstance(names, str) or len(names) < 2 or not set(names) <= columns.keys():
            raise ValueError(f"{OWNER} cannot cross {names!r}. Name two or more of {[*columns]}.")
        recipe.add_cross([columns[name] for name in names])
    recipe.add_helpful_crosses()
    return recipe


def _to_explain(array: pa.Array) -> tuple[Residuals, np.ndarray | None]:
    """The sample's labels, and if they are numbers of several values, their ranks."""
    labels = Labels(read_column(array, f"{OWNER}, in its label,"))
    label = LabelMeans(owner=OWNER).update_with_labels([], labels).label()
    if label.classes is None:
        _, places, counts = np.unique(labels.numbers, return_inverse=True, return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2)[places] if len(counts) > 1 else None
        return Residuals.of(labels.numbers[:, None], clips=True), ranks
    shown = np.argsort(label.means)[-_MOST_SEARCHED_CLASSES:] + len(label.classes) - label.width
    is_shown = label.class_ids(labels.present)[:, None] == shown
    return Residuals.of(is_shown.astype(np.float64), clips=False), None


def _named(picks: Sequence[Pick], taken: set[str]) -> dict[str, Pick]:
    """A column's first feature has the column's name."""
    named: dict[str, Pick] = {}
    for pick in picks:
        name = "_X_".join(column.name for column in pick.columns)
        if len(pick.columns) > 1 or name in named:
            name += f"_{pick.suffix}" if pick.suffix else ""
            while name in taken or name in named:
                name += "_"
        named[name] = pick
    return named


def _reason(name: str, pick: Pick) -> str:
    column = pick.columns[0]
    return f"{pick.reason}; {column.note}" if column.note and name == column.name else pick.reason


def _whole_feature(pick: Pick) -> Feature:
    """The pick's feature, for the columns as the table has them."""
    feature = pick.feature.reading(*(column.name for column in pick.columns))
    parsers = {n: x.new_parser() for n, x in enumerate(pick.columns) if x.new_parser is not None}
    if parsers:
        is_alone = len(pick.columns) == 1
        first = parsers[0] if is_alone else EachColumn(list(parsers.values()), list(parsers))
        feature = feature.after(first)
    dtypes = tuple(column.dtype for column in pick.columns)
    feature.dtype = dtypes if len(dtypes) > 1 else dtypes[0]
    return feature


def _gathered(
    space: keras.Layer, picks: Mapping[str, Pick], batches: Iterable[Labelled]
) -> TableState:
    """The space's state. Text is parsed once, and what features have in common is gathered once."""
    whole = space.new_state()
    fed, columns = dict(whole.states), dict(whole.columns)
    parsers: dict[str, tuple[str, keras.Layer]] = {}
    shared: dict[tuple[str, str], keras.Layer] = {}
    for name, pick in picks.items():
        if any(column.new_parser for column in pick.columns):
            fed[name] = fed[name][LATER].later
            columns[name] = [_parsed_name(column, parsers) for column in pick.columns]
        if pick.gathers is not None and (key := (pick.columns[0].name, pick.gathers)) in shared:
            states = fed.pop(name)
            states.update(dict.fromkeys(states, shared[key]))
        elif pick.gathers is not None:
            (shared[key],) = fed[name].values()
    specs = [*whole.specs, *(FeatureSpec(name, "", (1,)) for name in parsers)]
    state = TableState(specs, fed, whole.owner, columns)
    for x, labels in batches:
        read, _ = read_features(x, whole.specs, whole.owner, to_column)
        read |= {key: parsed(layer, read[name]) for key, (name, layer) in parsers.items()}
        state.update_with_labels(read, labels)
    whole.seen, whole.label = state.seen, state.label
    return whole


def _parsed_name(column: SampledColumn, parsers: dict[str, tuple[str, keras.Layer]]) -> str:
    if column.new_parser is None:
        return column.name
    key = f"{column.name}\0parsed"
    if key not in parsers:
        parsers[key] = column.name, column.new_parser()
    return key
