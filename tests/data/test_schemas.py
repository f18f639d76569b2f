import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import kprep
from kprep import schema_specs

from helpers import lists

pytestmark = pytest.mark.once(on="torch")
Dense, Ragged = tf.TensorSpec, tf.RaggedTensorSpec


@pytest.mark.parametrize(
    ("kind", "want"),
    [
        (pa.uint64(), Dense([None], tf.uint64)),
        (pa.float16(), Dense([None], tf.float16)),
        (pa.bool8(), Dense([None], tf.bool)),
        (pa.null(), Dense([None], tf.float64)),
        (pa.string_view(), Dense([None], tf.string)),
        (pa.uuid(), Dense([None], tf.string)),
        (pa.dictionary(pa.int8(), pa.string()), Dense([None], tf.string)),
        (pa.dictionary(pa.int8(), pa.int16()), Dense([None], tf.int16)),
        (pa.run_end_encoded(pa.int32(), pa.float32()), Dense([None], tf.float32)),
        (pa.timestamp("ns", "UTC"), Dense([None], tf.int64)),
        (pa.date32(), Dense([None], tf.int64)),
        (pa.time32("s"), Dense([None], tf.int64)),
        (pa.decimal128(18, 0), Dense([None], tf.int64)),
        (pa.decimal256(40, 2), Dense([None], tf.float64)),
        (pa.large_list(pa.int32()), Ragged([None, None], tf.int32, 1)),
        (pa.list_view(pa.list_(pa.string())), Ragged([None, None, None], tf.string, 2)),
        (pa.list_(pa.list_(pa.int8(), 3), 2), Dense([None, 2, 3], tf.int8)),
        (pa.list_(pa.list_(pa.int8(), 3)), Ragged([None, None, 3], tf.int8, 1)),
        (pa.list_(pa.list_(pa.int8()), 2), Ragged([None, 2, None], tf.int8, 2)),
        (pa.fixed_shape_tensor(pa.float32(), [2, 3]), Dense([None, 2, 3])),
        (pa.fixed_shape_tensor(pa.float32(), [2, 3], permutation=[1, 0]), Dense([None, 3, 2])),
    ],
    ids=str,
)
def test_spec_of_an_arrow_type_is_that_of_an_empty_table(kind, want):
    schema = pa.schema({"x": kind})
    assert schema_specs(schema) == {"x": want}
    assert want.is_compatible_with(kprep.to_tf(pa.Table.from_batches([], schema))["x"])


@pytest.mark.parametrize(
    "kind",
    [
        pa.struct({"a": pa.int8()}),
        pa.map_(pa.string(), pa.int8()),
        pa.list_(pa.struct({"a": pa.int8()})),
        pa.month_day_nano_interval(),
    ],
    ids=str,
)
def test_a_type_with_no_tensor_form_names_its_column(kind):
    table = pa.table({"fine": [1], "odd": pa.nulls(1, kind)})
    for convert in (lambda: schema_specs(table.schema), lambda: kprep.to_tf(table)):
        with pytest.raises(TypeError, match="column 'odd'.*no tensor form"):
            convert()
    assert list(schema_specs(table.schema, ["fine"])) == ["fine"]


def test_columns_pick_a_dict_or_one_spec():
    table = pa.table({"a": [1], "b": ["x"], "c": [0.5]})
    assert list(schema_specs(table.schema, ["c", "a"])) == ["c", "a"]
    assert schema_specs(table, "b") == Dense([None], tf.string)
    with pytest.raises(ValueError, match=r"no column 'z'.*\['a', 'b', 'c'\]"):
        schema_specs(table.schema, "z")
    with pytest.raises(ValueError, match="several columns named 'a'"):
        schema_specs(table.rename_columns(["a", "a", "c"]).schema)
    with pytest.raises(TypeError, match="Pass an Arrow, Polars or Ray schema"):
        schema_specs([1, 2])


def test_pandas_dtypes():
    frame = pd.DataFrame(
        {
            "small": np.int8([1, 2]),
            "nullable": pd.array([1, 2], "UInt32"),
            "text": ["a", None],
            "objects": pd.Series(["a", "b"], dtype=object),
            "category": pd.Categorical(["a", "b"]),
            "grade": pd.Categorical([1.5, 2.5]),
            "when": pd.to_datetime(["2020-01-01", "2020-01-02"], utc=True),
            "naive": pd.to_datetime(["2020-01-01", "2020-01-02"]),
            "tags": pd.array([["a"], ["b"]], pd.ArrowDtype(pa.list_(pa.string()))),
        }
    )
    specs = schema_specs(frame.dtypes)
    names = "int8 uint32 string string string float64 int64 int64 string"
    assert [spec.dtype.name for spec in specs.values()] == names.split()
    assert specs["tags"] == Ragged([None, None], tf.string, 1)
    assert schema_specs(frame) == specs
    assert all(specs[name].is_compatible_with(x) for name, x in kprep.to_tf(frame).items())
    with pytest.raises(TypeError, match="column 'span'"):
        schema_specs(pd.DataFrame({"span": pd.interval_range(0, 2)}).dtypes)


def test_a_dataframes_objects_are_looked_at():
    frame = pd.DataFrame({"ids": [[1], [2, 3]], "image": [np.ones((2, 3), "float32")] * 2})
    assert schema_specs(frame) == {
        "ids": Ragged([None, None], tf.int64, 1),
        "image": Dense([None, 2, 3]),
    }


def test_polars_schema():
    frame = pl.DataFrame(
        {
            "id": pl.Series([1, 2], dtype=pl.UInt16),
            "kind": pl.Series(["a", None], dtype=pl.Categorical),
            "size": pl.Series(["s", "l"], dtype=pl.Enum(["s", "l"])),
            "tags": [["a"], None],
            "xy": pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Float32, 2)),
            "day": [datetime.date(1970, 1, 3)] * 2,
            "nothing": [None, None],
        }
    )
    specs = schema_specs(frame.schema)
    assert specs == schema_specs(frame.lazy()) == schema_specs(frame.to_arrow().schema)
    assert (specs["xy"], specs["kind"]) == (Dense([None, 2]), Dense([None], tf.string))
    assert all(specs[name].is_compatible_with(x) for name, x in kprep.to_tf(frame).items())
    for odd in (pl.Series([object()], dtype=pl.Object), pl.Series([1], dtype=pl.Int128)):
        frame = pl.DataFrame({"odd": odd})
        with pytest.raises(TypeError, match="column 'odd'.*no tensor form"):
            schema_specs(frame.schema)
        with pytest.raises(TypeError, match="column 'odd'.*no tensor form"):
            kprep.to_tf(frame)


# An Arrow type, its values, a value as a tensor holds it, and the fill that stands for a null.
TEXT = st.text("aé\0 ", max_size=3)
CENTS = st.integers(-(10**9), 10**9).map(lambda n: decimal.Decimal(n).scaleb(-2))
LEAVES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1), int, -1),
    (pa.uint8(), st.integers(0, 254), int, 255),
    (pa.bool_(), st.booleans(), bool, False),
    (pa.float32(), st.floats(width=32, allow_nan=False, allow_subnormal=False), float, 0.5),
    (pa.string(), TEXT, str.encode, b"?"),
    (pa.string_view(), TEXT, str.encode, b"?"),
    (pa.large_binary(), st.binary(max_size=3), bytes, b"?"),
    (pa.dictionary(pa.int8(), pa.string()), TEXT, str.encode, b"?"),
    (pa.timestamp("ns"), st.integers(0, 2**62), int, -1),
    (pa.duration("ms"), st.integers(-(2**40), 2**40), int, -1),
    (pa.decimal128(12, 2), CENTS, float, 0.5),
    (pa.null(), st.none(), float, 0.5),
]


@st.composite
def typed_columns(draw):
    """A sliced, chunked column with nulls at every level, its fill and the lists it should give."""
    kind, values, held, fill = draw(st.sampled_from(LEAVES))
    sizes = draw(st.lists(st.sampled_from([None, None, 1, 2]), max_size=3))
    values = values | st.none()
    for size in reversed(sizes):
        is_large = size is None and draw(st.booleans())
        kind = pa.large_list(kind) if is_large else pa.list_(kind, size or -1)
        values = st.lists(values, min_size=size or 0, max_size=size or 3) | st.none()

    def expected(value, sizes):
        if not sizes:
            return fill if value is None else held(value)
        items = [None] * (sizes[0] or 0) if value is None else value
        return [expected(item, sizes[1:]) for item in items]

    chunks = draw(st.lists(st.lists(values, min_size=1, max_size=4), max_size=3))
    column = pa.chunked_array([pa.array(chunk, kind)[1:] for chunk in chunks], kind)
    return column, fill, [expected(row, sizes) for chunk in chunks for row in chunk[1:]]


@settings(max_examples=300)
@given(typed_columns())
def test_tensors_match_their_schemas_specs_and_keep_every_value(case):
    column, fill, want = case
    table = pa.table({"x": column})
    spec = schema_specs(table.schema, "x")
    for given_spec in (None, spec):
        tensor = kprep.to_tf(table, spec=given_spec, fill=fill)["x"]
        assert spec.is_compatible_with(tensor)
        assert list(tensor.shape[1:]) == list(spec.shape[1:])
        assert lists(tensor) == want
