"""Formats, folders and globs, and columns whose type differs from block to block."""

import bz2
import datetime
import gzip
import lzma
import pickle
import time
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import kprep
from kprep.data import file_tables, sources

from helpers import lists

pytestmark = pytest.mark.once(on="torch")
FRAME = pd.DataFrame({"code": ["007", "010", None], "n": [1, 2, 2**53 + 1], "x": [0.5, None, 2.0]})
ROWS = pa.Table.from_pandas(FRAME).to_pylist()


def write_stream(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path, index=True),
    "feather": lambda frame, path: frame.to_feather(path),
    "arrow": write_stream,
}


def rows_of(source, **options):
    return kprep.read(source, **options).to_table().to_pylist()


def values_of(source, name, **options):
    return [x for t in sources.table_batches(source, **options) for x in t[name].to_pylist()]


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_plain_and_compressed(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    WRITERS[suffix](FRAME, path)
    assert rows_of(path) == rows_of(str(path)) == ROWS
    assert pickle.loads(pickle.dumps(kprep.read(path))).to_table().to_pylist() == ROWS
    packers = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": pa.Codec("zstd")}
    for name, packer in packers.items():
        packed = tmp_path / f"t.{suffix}.{name}".upper()
        packed.write_bytes(packer.compress(path.read_bytes()))
        assert rows_of(packed) == ROWS
        packed.write_bytes(packed.read_bytes()[: packed.stat().st_size // 2])
        with pytest.raises(ValueError, match=f"cannot read .*{packed.name}"):
            rows_of(packed)
    with zipfile.ZipFile(f"{path}.zip", "w") as archive:
        archive.write(path, path.name)
    assert rows_of(f"{path}.zip") == ROWS


@pytest.mark.parametrize("suffix", WRITERS)
def test_folders_globs_and_lists(tmp_path, suffix):
    folder = tmp_path / "sales [old]"
    folder.mkdir()
    paths = [folder / f"part-{n}.{suffix}" for n in (1, 2, 10)]
    for at, path in enumerate(paths):
        WRITERS[suffix](FRAME.iloc[[at], :: (-1) ** at].reset_index(drop=True), path)
    for name in ("_SUCCESS", ".part-1.crc", "README.md", "info.json"):
        (folder / name).write_text("not data")
    for source in (folder, paths, f"{tmp_path}/**/*.{suffix}"):
        assert rows_of(source) == ROWS
    assert rows_of(paths[::-1], columns="n") == [{"n": row["n"]} for row in ROWS[::-1]]
    assert sorted(values_of(kprep.read(folder), "n", shuffle=True)) == FRAME["n"].tolist()
    (folder / "part-3.xlsx").write_text("")
    with pytest.warns(UserWarning, match="leaves out .*part-3.xlsx"):
        kprep.read(folder)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "ipc"])
def test_folders_named_for_a_value_are_columns(tmp_path, file_format):
    table = pa.table({"n": [1, 2, 3], "zip": ["00417", "1/2 a", None], "year": [2023, 2024, 2024]})
    options = {"partitioning": ["year", "zip"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, tmp_path / "run=1", format=file_format, **options)
    for source in (tmp_path / "run=1", f"{tmp_path}/run=1/*/*/*"):
        assert rows_of(source) == table.to_pylist()
    assert rows_of(tmp_path / "run=1", columns="year") == table.select(["year"]).to_pylist()


def test_what_cannot_be_read_is_named(tmp_path):
    for name, text in {
        "a.csv": "x,y\n1,2\n",
        "b.csv": "x\n1\n",
        "c.jsonl": "{}",
        "d": "x\n1",
    }.items():
        (tmp_path / name).write_text(text)
    for source, error, message in [
        (tmp_path / "none.csv", FileNotFoundError, "no data file at .*none.csv"),
        (f"{tmp_path}/*.parquet", FileNotFoundError, "no data file"),
        (f"{tmp_path}/*.csv", ValueError, "b.csv, found no column 'y'"),
        (f"{tmp_path}/*.*", ValueError, "two formats"),
        (tmp_path / "d", ValueError, 'format="csv"'),
        ([], TypeError, "Pass a path"),
        (FRAME, TypeError, "Pass a path"),
    ]:
        with pytest.raises(error, match=message):
            rows_of(source)
    assert rows_of(tmp_path / "d", format="csv") == [{"x": 1}]


def test_json_lines_keep_their_own_types(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text(
        '\ufeff{"id": "41", "x": NaN, "days": ["2024-01-01"], "any": 1}\r\n\n'
        '{"id": "42", "x": 1, "on": "2024-01-02", "any": "one"}\n'
    )
    assert rows_of(path, columns=["id", "x", "days", "on"]) == [
        {"id": "41", "x": None, "days": ["2024-01-01"], "on": None},
        {"id": "42", "x": 1, "days": None, "on": datetime.date(2024, 1, 2)},
    ]
    with pytest.raises(ValueError, match="t.jsonl.*any"):
        rows_of(path)
    with pytest.raises(ValueError, match="no column 'y'"):
        path.write_text('{"x": 1}')
        rows_of(path, columns=["x", "y"])
    path.write_text('[\n{"x": 1}\n]')
    with pytest.raises(ValueError, match="line 1 of .*t.jsonl.*not one JSON object"):
        rows_of(path)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "feather"])
@pytest.mark.parametrize("blank", [None, np.nan])
def test_a_first_file_with_no_value_takes_the_type_of_the_rest(tmp_path, suffix, blank):
    WRITERS[suffix](pd.DataFrame({"s": [blank], "n": [blank], "k": 0}), tmp_path / f"a.{suffix}")
    WRITERS[suffix](pd.DataFrame({"s": ["007"], "n": [7], "k": 1}), tmp_path / f"b.{suffix}")
    dataset = ds.dataset(tmp_path, format={"jsonl": "json"}.get(suffix, suffix))
    is_typed = blank is None or suffix != "feather"
    for source in [tmp_path, dataset][: 1 + is_typed]:
        batch = next(iter(kprep.to_dataset(source, 2, fill={"n": -1})))
        assert (lists(batch["s"]), lists(batch["n"])) == ([b"", b"007"], [-1, 7])
        space = kprep.FeatureSpace.from_data(source, verbose=0)
        # To Arrow's own CSV reader, an empty cell among strings is one.
        empty = [""] if source is dataset and suffix == "csv" else []
        assert space.preprocessors["s"].get_vocabulary(False) == ["007", *empty]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_type_that_differs_between_files_widens_or_is_named(tmp_path, suffix):
    for name, values in (("a", [1, 2]), ("b", [0.5])):
        WRITERS[suffix](pd.DataFrame({"size": values}), tmp_path / f"{name}.{suffix}")
    assert rows_of(tmp_path) == [{"size": 1}, {"size": 2}, {"size": 0.5}]
    WRITERS[suffix](pd.DataFrame({"size": list("SMLXYZ")}), tmp_path / f"c.{suffix}")
    with pytest.raises(ValueError, match=f"(?=.*'size')(?=.*c.{suffix})"):
        rows_of(tmp_path)


@pytest.mark.parametrize(
    ("value", "fix"), [("many", "missing="), ("0.5", "'float64'"), ("007", "'string'")]
)
def test_a_type_that_changes_past_the_survey_is_named(tmp_path, monkeypatch, value, fix):
    monkeypatch.setattr(file_tables, "SURVEYED_BYTES", 1)
    path = tmp_path / "long.csv"
    path.write_text("n,late\n" + "1234567890123456,\n" * 300_000 + f"{value},7\n")
    assert kprep.read(path).schema.field("late").type == pa.int64()
    assert sources.row_count(kprep.read(path, columns="n")) is None
    with pytest.raises(ValueError, match=f"'{value}' in row 300,001 of .*long.csv.*'n'.*{fix}"):
        rows_of(path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_slow_consumer_holds_little_of_the_file(tmp_path, suffix):
    rows, path = 1_500_000, tmp_path / f"x.{suffix}"
    table = pa.table({"text": pa.repeat("x" * 100, rows)})
    size = table.nbytes
    (pyarrow.csv.write_csv if suffix == "csv" else pq.write_table)(table, path)
    del table
    before, peak = pa.total_allocated_bytes(), 0
    for _ in sources.table_batches(kprep.read(path)):
        time.sleep(0.01)
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert peak < size / 2
