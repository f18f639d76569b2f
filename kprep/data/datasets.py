"""`to_dataset`: a table, in memory or not, as a typed `tf.data.Dataset`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from kprep.columns import Table
from kprep.columns.features import FeatureSpec
from kprep.columns.layout import cells_in_row
from kprep.columns.tables import check_columns
from kprep.data import sources
from kprep.data.convert import as_dtype, check_options, columns_to_tf, option_for
from kprep.data.file_inputs import as_files
from kprep.data.file_tables import Files
from kprep.data.saved_index import is_unnamed_index
from kprep.data.schemas import column_specs, spec_for
from kprep.data.shaped import nested
from kprep.data.typed_columns import batch_columns
from kprep.process import has_peers
from kprep.shims.backend import TfTensor
from kprep.shims.tensorflow import leave_accelerators_alone

_OWNER = "to_dataset"
# Python converts about this many rows at once, or this many values, and TensorFlow cuts batches.
_ROWS_A_STEP = 2**14
_CELLS_A_STEP = 2**21

# AutoGraph has nothing to do in these functions, and warns if it cannot read their source.
_as_written = tf.autograph.experimental.do_not_convert


def to_dataset(
    source: Any,
    batch_size: int,
    label: str | Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    *,
    columns: Sequence[str] | None = None,
    dtype: Any = None,
    fill: Any = None,
    time_unit: Any = None,
) -> tf.data.Dataset:
    """Makes a `tf.data.Dataset` of a table's batches: dicts of tensors, or `(features, label)`.

    Args:
        source: A DataFrame, an Arrow table or a dict of columns; or files, as paths or from
            `kprep.read`, a `pyarrow.dataset.Dataset` or a Ray dataset, which are read anew in
            each epoch and never held whole.
        batch_size: The rows in each batch but the last.
        label: The name of the label's column, or a list of names for a dict of labels.
        shuffle: Whether to give each epoch another order. A table in memory is shuffled whole,
            and a dataset by pieces and in a buffer.
        seed: Makes the shuffled orders repeatable. Where several processes train together, it is
            0 by default.
        columns: The features to read. By default, every column but the label and an unnamed
            index that pandas saved.
        dtype: The dtype to cast to, or a dict of them by column.
        fill: The value to put where one is missing, or a dict of them by column.
        time_unit: The unit that times are counted in, as for `to_tf`. A `FeatureSpace` needs "s".

    >>> table = {"city": ["Oslo", "Lima", "Pune"], "late": [0, 1, 0]}
    >>> features, late = next(iter(kprep.to_dataset(table, 2, label="late")))
    >>> features["city"].numpy().tolist(), late.numpy().tolist()
    ([b'Oslo', b'Lima'], [0, 1])
    """
    leave_accelerators_alone()
    sources.check_batch_size(batch_size, _OWNER)
    source = as_files(source, takes_values=False)
    if isinstance(source, Files) and columns is not None:
        source = source.select([*_listed(columns), *_listed(label)])
    is_streamed = sources.is_table_source(source)
    table = None if is_streamed else batch_columns(source, _OWNER)
    if table is None and not is_streamed:
        raise TypeError(
            f"{_OWNER} got a {type(source).__name__}. Pass a DataFrame, an Arrow table, a dict of "
            "columns, a path, or an Arrow or Ray dataset."
        )
    present = sources.column_names(source) if table is None else list(table)
    labels = _listed(label)
    others = [x for x in present if x not in labels and not is_unnamed_index(x)]
    features = others if columns is None else _listed(columns)
    names = list(dict.fromkeys([*features, *labels]))
    check_columns(names, present, _OWNER)
    if not features:
        raise ValueError(f"{_OWNER} got no column to use as a feature, of {present}.")
    options = {"dtype": dtype, "fill": fill, "time_unit": time_unit, "warns_of_ticks": True}
    check_options(options, names, _OWNER)
    if shuffle and seed is None and has_peers():
        # Each process takes its share of one order, so all must agree on that.
        seed = 0
    seeds = np.random.SeedSequence(seed) if shuffle else None

    def arranged(batch: dict[str, TfTensor]) -> object:
        x = {name: batch[name] for name in features}
        if isinstance(label, list | tuple):
            return x, {name: batch[name] for name in label}
        return x if label is None else (x, batch[cast(str, label)])

    if table is None:
        batches = _streamed(source, names, int(batch_size), options, seeds)
    else:
        batches = _in_memory(table, names, int(batch_size), options, seeds)
    return batches.map(_as_written(arranged)).prefetch(2)


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str | int) else list(names)


def _in_memory(
    table: Mapping[str, object],
    names: list[str],
    batch_size: int,
    options: dict[str, object],
    seeds: np.random.SeedSequence | None,
) -> tf.data.Dataset:
    """Converts once, so that an epoch runs no Python."""
    tensors = columns_to_tf(Table(names, lambda at: table[names[at]]), options, _OWNER)
    lengths = {name: x.shape[0] if x.shape.rank else None for name, x in tensors.items()}
    rows = lengths[names[0]]
    if rows is None or set(lengths.values()) != {rows}:
        raise ValueError(f"{_OWNER} got columns of lengths {lengths}. Give each one value a row.")
    for name, tensor in tensors.items():
        if isinstance(tensor, tf.SparseTensor):
            raise TypeError(f"{_OWNER} column {name!r} is sparse. Pass it dense, or as lists.")
    specs = {name: _open_spec(tensor) for name, tensor in tensors.items()}
    if seeds is None:
        return _cut(tensors, tf.constant(rows, tf.int64), batch_size, specs)

    def epoch(key: tf.Tensor) -> tf.data.Dataset:
        order = tf.random.experimental.stateless_shuffle(tf.range(rows), tf.stack([key, key]))

        def batch(start: tf.Tensor) -> dict[str, TfTensor]:
            picked = order[start : start + batch_size]
            return {
                name: _with_spec(tf.gather(x, picked), specs[name]) for name, x in tensors.items()
            }

        return tf.data.Dataset.range(0, rows, batch_size).map(_as_written(batch))

    keys = tf.data.Dataset.random(int(seeds.generate_state(1)[0]), True).take(1)
    return _counted(keys.flat_map(_as_written(epoch)), rows, batch_size)


def _streamed(
    source: Any,
    names: list[str],
    batch_size: int,
    options: dict[str, object],
    seeds: np.random.SeedSequence | None,
) -> tf.data.Dataset:
    dtypes = {
        name: as_dtype(dtype, f"{_OWNER} column {name!r}")
        for name in names
        if (dtype := option_for(name, options["dtype"])) is not None
    }
    if isinstance(source, Files):
        source = source.expecting(FeatureSpec(name, one.name, ()) for name, one in dtypes.items())
    specs = column_specs(sources.arrow_schema(source, names), names, _OWNER)
    specs |= {name: spec_for(tuple(specs[name].shape), dtype) for name, dtype in dtypes.items()}
    cells = sum(cells_in_row(tuple(spec.shape)) for spec in specs.values())
    step = batch_size * max(1, min(_ROWS_A_STEP, _CELLS_A_STEP // cells) // batch_size)

    def blocks() -> Iterator[tuple[dict[str, TfTensor], int]]:
        seed = None if seeds is None else int(seeds.spawn(1)[0].generate_state(1)[0])
        for table in sources.table_batches(source, step, names, seeds is not None, seed):
            block = Table(table.column_names, table.column)
            yield columns_to_tf(block, {**options, "spec": specs}, _OWNER), len(table)

    signature = (specs, tf.TensorSpec((), tf.int64))
    dataset = tf.data.Dataset.from_generator(blocks, output_signature=signature).prefetch(1)
    dataset = dataset.flat_map(_as_written(lambda x, rows: _cut(x, rows, batch_size, specs)))
    return _counted(dataset, sources.row_count(source), batch_size)


def _cut(
    tensors: dict[str, TfTensor], rows: tf.Tensor, batch_size: int, specs: dict[str, tf.TypeSpec]
) -> tf.data.Dataset:
    def batch(start: tf.Tensor) -> dict[str, TfTensor]:
        end = start + batch_size
        return {name: _with_spec(x[start:end], specs[name]) for name, x in tensors.items()}

    return tf.data.Dataset.range(0, rows, batch_size).map(_as_written(batch))


def _open_spec(tensor: TfTensor) -> tf.TypeSpec:
    return spec_for((None, *tensor.shape[1:]), tensor.dtype)


def _with_spec(tensor: TfTensor, spec: tf.TypeSpec) -> TfTensor:
    """Puts back the fixed sizes that TensorFlow forgets when it takes rows of a ragged tensor."""
    if not isinstance(tensor, tf.RaggedTensor):
        return tensor
    values = tf.ensure_shape(tensor.flat_values, [None, *spec.shape[spec.ragged_rank + 1 :]])
    return nested(values, tensor.nested_row_splits, tuple(spec.shape))


def _counted(dataset: tf.data.Dataset, rows: int | None, batch_size: int) -> tf.data.Dataset:
    if rows is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(-(-rows // batch_size)))
