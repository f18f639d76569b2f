import sys
import time

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import kprep
from kprep import schema_specs, to_dataset
from kprep.data import sources, table_streams

from helpers import arr, assert_same, lists

once = pytest.mark.once(on="torch")
COUNT = 1000
TABLE = pa.table(
    {
        "row": np.arange(COUNT),
        "city": [None if n % 11 == 0 else f"c{n % 7}" for n in range(COUNT)],
        "tags": [[n] * (n % 3) for n in range(COUNT)],
        "late": np.arange(COUNT) % 2,
    }
)


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    for start in range(0, COUNT, 300):
        pq.write_table(TABLE[start : start + 300], folder / f"{start}.parquet", row_group_size=70)
    return ds.dataset(folder)


@pytest.fixture(params=["table", "parquet"])
def source(request, parquet):
    return parquet if request.param == "parquet" else TABLE


def column_of(dataset, name):
    return [value for batch in dataset for value in lists(batch[name])]


def read(source, **options):
    return pa.concat_tables(sources.table_batches(source, **options))


@once
def test_batches_are_typed_in_order_and_whole(source):
    dataset = to_dataset(source, 128, label="late")
    specs = schema_specs(TABLE.schema)
    label = specs.pop("late")
    assert dataset.element_spec == (specs, label)
    assert len(dataset) == 8
    features, labels = zip(*dataset, strict=True)
    assert [len(batch) for batch in labels] == [128] * 7 + [104]
    assert column_of(features, "tags") == TABLE["tags"].to_pylist()
    assert column_of(features, "city")[:2] == [b"", b"c1"]
    assert_same(np.concatenate(labels), TABLE["late"])


@once
def test_a_shuffle_keeps_rows_together_and_follows_its_seed(source):
    dataset = to_dataset(source, 128, shuffle=True, seed=1)
    assert dataset.element_spec == schema_specs(TABLE.schema)
    first, second = list(dataset), list(dataset)
    rows = column_of(first, "row")
    assert sorted(rows) == sorted(column_of(second, "row")) == list(range(COUNT))
    assert abs(np.corrcoef(rows, range(COUNT))[0, 1]) < 0.2
    assert rows != column_of(second, "row")
    assert column_of(first, "tags") == [[n] * (n % 3) for n in rows]
    again = to_dataset(source, 128, shuffle=True, seed=1)
    assert column_of(again.repeat(2), "row") == column_of(first + second, "row")
    assert column_of(to_dataset(source, 128, shuffle=True, seed=2), "row") != rows


@once
@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame])
def test_other_tables_in_memory(make):
    table = make({"tags": [["a"], ["b"], []], "y": [0, 1, 0], "z": [1.5, 2.5, 3.5]})
    x, y = next(iter(to_dataset(table, 2, label=["y", "z"])))
    assert isinstance(x["tags"], tf.RaggedTensor)
    assert (list(x), lists(x["tags"]), lists(y["z"])) == (["tags"], [[b"a"], [b"b"]], [1.5, 2.5])


@once
@pytest.mark.parametrize("wrap", [lambda table: table, ds.dataset])
@pytest.mark.parametrize("shuffle", [False, True])
def test_columns_dtypes_fills_and_fixed_sizes(wrap, shuffle):
    pairs = [[["a"], []], [["b"], ["c"]]]
    table = pa.table(
        {
            "id": [2**53 + 1, None],
            "pairs": pa.array(pairs, pa.list_(pa.list_(pa.string_view()), 2)),
            "x": [1, None],
            "odd": [{"a": 1}, None],
        }
    )
    options = {"columns": ["id", "pairs", "x"], "dtype": {"x": "float32"}, "fill": {"id": -1}}
    dataset = to_dataset(wrap(table), 1, shuffle=shuffle, **options)
    assert dataset.element_spec == {
        "id": tf.TensorSpec([None], tf.int64),
        "pairs": tf.RaggedTensorSpec([None, 2, None], tf.string, 2),
        "x": tf.TensorSpec([None], tf.float32),
    }
    batches = sorted(dataset, key=lambda batch: -int(batch["id"][0]))
    assert column_of(batches, "id") == [2**53 + 1, -1]
    assert column_of(batches, "pairs") == [[[b"a"], []], [[b"b"], [b"c"]]]
    empty = wrap(table.select(options["columns"])[:0])
    assert list(to_dataset(empty, 4, shuffle=shuffle)) == []
    with pytest.raises(TypeError, match="column 'odd'"):
        to_dataset(wrap(table), 1, fill=0)


@once
def test_mistakes_are_named(source):
    with pytest.raises(ValueError, match="no column 'lat'.*'late'"):
        to_dataset(source, 4, label="lat")
    with pytest.raises(ValueError, match="batch_size=0"):
        to_dataset(source, 0)
    with pytest.raises(ValueError, match="no column to use as a feature"):
        to_dataset(source, 4, label=TABLE.column_names)
    with pytest.raises(TypeError, match="got a float. Pass a DataFrame"):
        to_dataset(1.5, 4)
    with pytest.raises(ValueError, match="lengths {'a': 2, 'b': 1}"):
        to_dataset({"a": [1, 2], "b": [1]}, 4)


def test_keras_trains_on_a_streamed_dataset(parquet):
    dataset = to_dataset(parquet, 250, "late", True, 0, columns=["late"], dtype="float32")
    inputs = {"late": keras.Input((), name="late")}
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.ops.expand_dims(inputs["late"], 1)))
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
    assert model.fit(dataset, epochs=8, shuffle=False, verbose=0).history["loss"][-1] < 1e-2


def test_adapt_streams_a_dataset(tmp_path):
    values = np.random.default_rng(0).integers(0, 50, table_streams.BLOCK_ROWS + 5)
    pq.write_table(pa.table({"x": values}), tmp_path / "x.parquet")
    dataset = ds.dataset(tmp_path)
    streamed, whole, scale = kprep.IntegerLookup(), kprep.IntegerLookup(), kprep.Normalization()
    streamed.adapt(dataset, verbose=0)
    whole.adapt(values)
    assert streamed.get_vocabulary() == whole.get_vocabulary()
    scale.adapt(dataset, steps=1, verbose=0)
    mean = keras.ops.convert_to_numpy(scale.mean).item()
    assert mean == pytest.approx(values[: table_streams.BLOCK_ROWS].mean(), rel=1e-6)


@once
def test_a_feature_space_streams_and_encodes_tensors_as_it_does_the_table(tmp_path):
    hours = np.arange(COUNT) * np.timedelta64(7, "h") + np.datetime64("2024-01-01", "us")
    table = TABLE.append_column("at", pa.array(hours))
    table = table.append_column("day", table["at"].cast(pa.date32()))
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=300)
    files = ds.dataset(tmp_path)
    streamed, whole = (kprep.FeatureSpace.from_data(x, verbose=0) for x in (files, table))
    assert streamed.get_feature_names_out().tolist() == whole.get_feature_names_out().tolist()
    streamed.adapt(files, verbose=0)
    encoded = to_dataset(files, COUNT, time_unit="s").map(streamed)
    np.testing.assert_allclose(arr(next(iter(encoded))), arr(whole(table)), atol=1e-6)


@once
def test_a_filtered_dataset_keeps_its_filter(parquet):
    filtered = parquet.filter(ds.field("late") == 1)
    assert (sources.row_count(parquet), sources.row_count(filtered)) == (COUNT, None)
    for shuffle in (False, True):
        rows = read(filtered, columns=["row"], shuffle=shuffle)["row"].to_pylist()
        assert sorted(rows) == list(range(1, COUNT, 2))


@once
@pytest.mark.parametrize("file_format", ["csv", "parquet", "ipc"])
def test_partitioned_files_read_as_arrow_reads_them(file_format, tmp_path):
    table = TABLE.drop_columns("tags")
    ds.write_dataset(
        table, tmp_path, format=file_format, partitioning=["city"], partitioning_flavor="hive"
    )
    dataset = ds.dataset(tmp_path, format=file_format, partitioning="hive")
    assert read(dataset) == dataset.to_table()
    assert read(dataset, columns=["city"]) == dataset.to_table(["city"])
    assert read(dataset, shuffle=True).sort_by("row") == dataset.to_table().sort_by("row")


@once
@pytest.mark.parametrize("encoding", ["utf8", "latin1"])
def test_csv_options_are_kept(encoding, tmp_path):
    # In Latin-1 these two letters are also valid UTF-8, for another letter.
    with pa.output_stream(tmp_path / "x.csv.gz") as file:
        file.write("title\n007;Ã©\n8;-\n".encode(encoding))
    file_format = ds.CsvFileFormat(
        pyarrow.csv.ParseOptions(delimiter=";"),
        read_options=pyarrow.csv.ReadOptions(
            skip_rows=1, column_names=["code", "name"], encoding=encoding
        ),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types={"code": pa.string()}, null_values=["-"], strings_can_be_null=True
        ),
    )
    dataset = ds.dataset(tmp_path, format=file_format)
    assert read(dataset, columns=["name"]).to_pydict() == {"name": ["Ã©", None]}
    assert read(dataset).to_pydict() == {"code": ["007", "8"], "name": ["Ã©", None]}


@once
@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_a_slow_consumer_does_not_make_arrow_hold_the_file(file_format, tmp_path):
    rows, path = 1_500_000, tmp_path / "x"
    table = pa.table({"x": np.arange(rows), "text": pa.repeat("x" * 100, rows)})
    size = table.nbytes
    if file_format == "csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pq.write_table(table, path, row_group_size=100_000)
    del table
    before, peak = pa.total_allocated_bytes(), 0
    for _ in sources.table_batches(ds.dataset(path, format=file_format)):
        time.sleep(0.03)
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert peak < size / 2


@once
def test_a_shuffle_longer_than_its_buffer_loses_no_row(parquet, monkeypatch):
    monkeypatch.setattr(table_streams, "SHUFFLED_ROWS", 200)
    batches = list(sources.table_batches(parquet, 64, shuffle=True, seed=0))
    assert [len(batch) for batch in batches] == [64] * 15 + [40]
    assert pa.concat_tables(batches).sort_by("row").to_pydict() == TABLE.to_pydict()


@once
def test_blocks_of_unlike_types_widen_or_raise():
    def joined(*columns):
        return table_streams.joined([pa.table({"x": column}) for column in columns])[
            "x"
        ].to_pylist()

    assert joined([None], [2**53 + 1]) == [None, 2**53 + 1]
    assert joined([1], [0.5]) == [1, 0.5]
    assert joined([np.nan], ["a"]) == [None, "a"]
    assert joined([None], [[]], [["a"]]) == [None, [], ["a"]]
    for columns in (([2**53 + 1], [0.5]), ([1], ["a"])):
        with pytest.raises(ValueError, match="differ in type"):
            joined(*columns)


# On the backend whose tests do not start Ray.
@pytest.mark.once(on="torch")
def test_importing_kprep_ray_does_not_import_ray():
    assert callable(kprep.ray.adapt)
    assert "ray" not in sys.modules


@once
@pytest.mark.parametrize("in_lists", [False, True])
def test_chunks_with_different_dictionaries_shuffle(in_lists, tmp_path):
    parts = []
    for part in "ab":
        shops = pa.array([*(f"{part}{n}" for n in range(100)), None])
        coded = pa.DictionaryArray.from_arrays(pa.array(range(101), pa.int8()), shops)
        column = pa.ListArray.from_arrays(range(102), coded) if in_lists else coded
        parts.append(pa.table({"shop": column}))
        with pa.ipc.new_file(tmp_path / f"{part}.arrow", parts[-1].schema) as file:
            file.write_table(parts[-1])
    whole = pa.concat_tables(parts)
    for source in (tmp_path, ds.dataset(tmp_path, format="ipc"), ds.dataset(whole)):
        rows = read(kprep.read(source) if source is tmp_path else source, shuffle=True)
        assert sorted(map(str, rows["shop"].to_pylist())) == sorted(
            map(str, whole["shop"].to_pylist())
        )
        assert len(column_of(to_dataset(source, 32, shuffle=True), "shop")) == 202


@once
@pytest.mark.parametrize("encoding", ["latin1", "utf-16"])
def test_a_csv_dataset_of_many_blocks_loses_and_repeats_no_row(encoding, tmp_path):
    rows = "".join(f"{n},{'é' * (n > 900)}\n" for n in range(1000))
    (tmp_path / "x.csv").write_text(f"title,\nn,late\n{rows}", encoding)
    options = pyarrow.csv.ReadOptions(skip_rows=1, block_size=128, encoding=encoding)
    table = read(ds.dataset(tmp_path, format=ds.CsvFileFormat(read_options=options)))
    assert table.to_pydict() == {"n": list(range(1000)), "late": [""] * 901 + ["é"] * 99}


@once
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", ["arrow", "typed", "dataset", "pandas", "polars", "dict", "jsonl"])
def test_a_list_or_vector_column_that_is_all_missing(kind, shuffle, tmp_path):
    seen = {"tags": [["a"], ["a", "b"]], "ids": [[1], [2, 3]], "xy": [[0.5, 1.5], [2.5, 0.5]]}
    seen["city"] = ["Oslo", "Lima"]
    space = kprep.FeatureSpace.from_data(seen, verbose=0)
    blank = {name: [None] * 3 for name in seen}
    typed = pa.table(blank, pa.table(seen).schema)
    pd.DataFrame(blank).to_json(tmp_path / "x.jsonl", orient="records", lines=True)
    source = {
        "arrow": pa.table(blank),
        "typed": typed,
        "dataset": ds.dataset(typed),
        "pandas": pd.DataFrame(blank),
        "polars": pl.DataFrame(blank),
        "dict": blank,
        "jsonl": tmp_path,
    }[kind]
    dataset = to_dataset(source, 2, shuffle=shuffle)
    want = arr(space(blank))
    assert_same(np.concatenate([arr(space(batch)) for batch in dataset]), want)
    assert_same(np.concatenate([arr(batch) for batch in dataset.map(space)]), want)
    if kind == "dict":
        with pytest.raises(tf.errors.InvalidArgumentError, match="tags.*got one float64 a row"):
            list(to_dataset({**blank, "tags": [0.5] * 3}, 2).map(space))
