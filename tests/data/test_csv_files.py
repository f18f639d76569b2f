"""CSV files as people save them: the clean file's table, or a message with the cause."""

import csv
import datetime
import io
import re

import hypothesis
import hypothesis.strategies as st
import pyarrow as pa
import pytest

import kprep

pytestmark = pytest.mark.once(on="torch")
CLEAN = """shop,postcode,price,units,day,member
Café Nord,00417,1234.5,3,2024-01-02,true
"Fig, Yam",90210,,1200,2024-02-13,false
NA,01234,-0.75,15,2024-11-25,true
"""
TABLE = {
    "shop": ["Café Nord", "Fig, Yam", "NA"],
    "postcode": ["00417", "90210", "01234"],
    "price": [1234.5, None, -0.75],
    "units": [3, 1200, 15],
    "day": [datetime.date(2024, 1, 2), datetime.date(2024, 2, 13), datetime.date(2024, 11, 25)],
    "member": [True, False, True],
}
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)


def written(rows=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows or csv.reader(CLEAN.splitlines()))
    return text.getvalue()


SEMICOLONS = written(delimiter=";")


@pytest.fixture
def table_of(tmp_path):
    def read(data, **options):
        path = tmp_path / "shops.csv"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return kprep.read(path, **options).to_table()

    return read


SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "all quoted": written(quoting=csv.QUOTE_ALL, delimiter=";"),
    "empty rows": f"\n,,\n{HEADER}\n{ROWS[0]}  \n,,,,,\n, ,,,,\n{ROWS[1]}{ROWS[2]},,,,,\n\n",
    "spaces": re.sub(r",(?! )", " , ", CLEAN.replace('",', '"\0')).replace("\0", ", "),
    "space before a quote": CLEAN.replace(",00417", ', "00417"'),
    "last separator": CLEAN.replace("\n", ",\n"),
    "pandas index": f",{HEADER}" + "".join(f"{n},{row}" for n, row in enumerate(ROWS)),
    "unseen differences": CLEAN.replace("é N", "e\u0301\u00a0N"),
    "other spellings": CLEAN.replace("true", "TRUE").replace(",,", ",N/A,").replace(",3,", ",+3,"),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
}


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_files_table(table_of, name):
    table = table_of(SAME[name])
    assert table.to_pydict() == TABLE
    assert list(map(str, table.schema.types[1:4])) == ["string", "double", "int64"]


@pytest.mark.parametrize(
    ("data", "message", "options"),
    [
        (f"Shops\n\n{CLEAN}", "skip_rows=2", {"skip_rows": 2}),
        (f"Shops,,,,,\n,,,,,\n{CLEAN}", "skip_rows=2", {"skip_rows": 2}),
        (f"Shops\n{SEMICOLONS.replace(',', '@')}", "skip_rows=", None),
        (f"sep=;\n{SEMICOLONS}", "skip_rows=1", {"skip_rows": 1}),
        (f"# Exported today\n{CLEAN}", "skip_rows=1", {"skip_rows": 1}),
        (f"Where,,What,,,\n{CLEAN}", "skip_rows=1", {"skip_rows": 1}),
        (BODY, r"header=\[names\]", {"header": list(TABLE)}),
        (f"{CLEAN}Total,,1233.75,1218,,\n", "totals_row=True", {"totals_row": True}),
        (CLEAN.encode("cp1252"), 'encoding="cp1252"', {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16-le"), "state its encoding", {"encoding": "utf-16-le"}),
        (
            SEMICOLONS.replace(".", ","),
            "'1234,5' in row 1 .*'price'.*decimal=\",\"",
            {"decimal": ","},
        ),
        (CLEAN.replace("1200", '"1,200"'), 'decimal=",".* or .*thousands=","', {"thousands": ","}),
        (
            SEMICOLONS.replace(".", ",").replace("1234,", "1.234,").replace("1200", "1.200"),
            'decimal=",", thousands="."',
            {"decimal": ",", "thousands": "."},
        ),
        (SEMICOLONS.replace("1200", "1.200"), "'1.200'.*decimals or thousands", None),
        (SEMICOLONS.replace("1200", "1\u202f200"), 'thousands=" "', {"thousands": " "}),
        (
            CLEAN.replace(",,", ",#DIV/0!,"),
            r"row 2 .*missing=\['#DIV/0!'\]",
            {"missing": "#DIV/0!"},
        ),
        (CLEAN.replace("-0.75", "(0.75)"), "'price'.*plainly", None),
        (CLEAN.replace("1234.5", "$1234.5").replace("-0.75", "$2"), "'price'.*currency", None),
        (f"{HEADER},,EUR,,,\n{BODY}", "'EUR' in row 1", None),
        (CLEAN + CLEAN, "'price' in row 4", None),
        (CLEAN.replace("2024-02-13", "2024-02-30"), "'2024-02-30' in row 2 .*'day'", None),
        (CLEAN.replace("1234.5", "1234,5"), "6 columns .* but 7 in the row 'Café", None),
        (CLEAN.replace("units", "price"), "several columns named 'price'", None),
        ("", "holds no rows", None),
    ],
)
def test_a_doubt_is_named_with_the_option_that_settles_it(table_of, data, message, options):
    with pytest.raises(ValueError, match=message) as error:
        table_of(data)
    assert "shops.csv" in str(error.value)
    assert options is None or table_of(data, **options).to_pydict() == TABLE


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y"])
def test_dates_that_are_not_iso_are_not_guessed(table_of, spelling):
    text = CLEAN
    for day in TABLE["day"]:
        text = text.replace(str(day), day.strftime(spelling))
    with pytest.warns(UserWarning, match="'day' as text.*date_format="):
        assert table_of(text)["day"].type == pa.string()
    for date_format in (spelling, {"day": spelling}):
        assert table_of(text, date_format=date_format).to_pydict() == TABLE
    with pytest.raises(ValueError, match="row 1 .*'day'"):
        table_of(text, date_format="%Y %m")


@pytest.mark.parametrize(
    ("values", "want"),
    [
        (["9007199254740993", "", "1"], [2**53 + 1, None, 1]),
        (["9007199254740993.0", "9223372036854775807"], [2**53 + 1, 2**63 - 1]),
        (["18446744073709551615", "1"], ["18446744073709551615", "1"]),
        (["1", "2.5", "inf", "NaN"], [1, 2.5, float("inf"), None]),
        (["0x1F", "0x20"], ["0x1F", "0x20"]),
        ([*"1234567", *(f"C{n}" for n in range(5))], [*"1234567", *(f"C{n}" for n in range(5))]),
        (["", "NA"], [None, None]),
        (
            ["2024-03-01", "2024-03-01 10:30:00.123456789"],
            [datetime.datetime(2024, 3, 1), datetime.datetime(2024, 3, 1, 10, 30, 0, 123456)],
        ),
        (
            ["2024-03-01T10:00+01:00", "2024-07-01T10:00:00+02:00"],
            [datetime.datetime(2024, 3, 1, 10), datetime.datetime(2024, 7, 1, 10)],
        ),
        (["2024-03-01 10:00:00+0900"], [datetime.datetime(2024, 3, 1, 1, tzinfo=datetime.UTC)]),
        (["2024-03-01 10:00:00 UTC"], [datetime.datetime(2024, 3, 1, 10, tzinfo=datetime.UTC)]),
    ],
)
def test_a_columns_values_choose_its_type(table_of, values, want):
    assert table_of(written([["x", "y"], *([one, "a"] for one in values)]))["x"].to_pylist() == want


def test_the_advice_fits_the_date(table_of):
    with pytest.warns(UserWarning, match='as in kprep.read\\(..., date_format="%m/%d/%Y"\\), or'):
        table_of("day\n09/22/1986\n")


def test_a_comma_in_a_name_does_not_pass_for_the_separator(table_of):
    text = "price, EUR;units\n1,5;2\n2,5;3\n"
    with pytest.raises(ValueError, match="both ',' and ';'.*separator=';'"):
        table_of(text)
    table = table_of(text, separator=";", decimal=",")
    assert table.to_pydict() == {"price, EUR": [1.5, 2.5], "units": [2, 3]}


def test_a_lone_column_of_decimal_commas_is_named(table_of):
    with pytest.raises(ValueError, match='separator=";", decimal=","'):
        table_of("price\n1,5\n2\n")
    assert table_of("price\n1,5\n2\n", separator=";", decimal=",").to_pydict() == {
        "price": [1.5, 2]
    }


def test_a_title_as_wide_as_the_table_is_named(table_of):
    with pytest.raises(ValueError, match="'n' in row 1 .*skip_rows="):
        table_of("Report,May\ncity,n\nOslo,1\nRome,2\n")


def test_stated_types_win(table_of):
    types = {"postcode": int, "units": "float32", "price": str, "day": "datetime"}
    table = table_of(CLEAN, types=types, columns=list(types))
    assert list(table.to_pylist()[0].values()) == [417, 3, "1234.5", datetime.datetime(2024, 1, 2)]
    with pytest.raises(ValueError, match="'1200' in row 2 .*'units'.*int8"):
        table_of(CLEAN, types={"units": "int8"})


def test_near_misses_are_pointed_out(table_of):
    with pytest.warns(UserWarning, match="'Plain', which is another category than 'plain'"):
        table_of("kind\nplain\nPlain\n")
    with pytest.warns(UserWarning, match="it’s well–known', which is another category"):
        table_of("kind\nit's well-known\nit’s well–known\n")
    for code in ("hhs", "HHS.", "\uff28\uff28\uff33"):
        with pytest.warns(UserWarning, match=f"'{code}', which is another category than 'HHS'"):
            table_of(f"office\nHHS\n{code}\n")
    assert len(table_of("unit\nmm\nMm\n", types={"unit": "string"})) == 2
    with pytest.warns(UserWarning, match="'sale_date'.*serial dates"):
        table_of("sale_date\n45293\n45335\n")


def test_a_stray_quote_does_not_swallow_rows(table_of):
    texts = ['"Hi, he said', "plain", 'and "then" left']
    data = "y\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    with pytest.raises(ValueError, match="quote on line 2 .*quoted=False"):
        table_of(data)
    assert table_of(data, quoted=False)["text"].to_pylist() == texts


def test_what_only_looks_like_a_fault_can_be_confirmed(table_of):
    assert table_of("land,2024\na,1\n", header=True).column_names == ["land", "2024"]
    assert table_of("0,1\n5,6\n").column_names == ["0", "1"]
    assert len(table_of("brand,n\nShell,1\nTotal,2\n", totals_row=False)) == 2
    assert len(table_of("brand,n\nTotal,1\nTotal,2\n")) == 2
    assert table_of("tags\na;b\nc;d\n", separator=",")["tags"].to_pylist() == ["a;b", "c;d"]
    assert table_of('x\n1\n""\n2\n')["x"].to_pylist() == [1, None, 2]
    assert table_of(HEADER).shape == (0, 6)


@pytest.mark.parametrize(
    "option",
    [
        {"separator": ", "},
        {"encoding": "hex"},
        {"decimal": ";"},
        {"thousands": "."},
        {"format": "xlsx"},
        {"skip_rows": -1},
        {"header": False},
        {"missing": [-999]},
        {"date_format": "dd/mm/yyyy"},
        {"types": {"price": "money"}},
        {"types": {"prize": "float64"}},
    ],
)
def test_a_bad_option_is_named(table_of, option):
    with pytest.raises(ValueError, match=f"kprep.read.*{next(iter(option)).removesuffix('s')}"):
        table_of(CLEAN, **option)


CELLS = st.text('ab ,;\t"\n\ré', min_size=1).filter(str.strip)


@hypothesis.given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t|"))
def test_text_that_a_writer_quotes_comes_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "x.csv"
    path.write_bytes(written([("a", "b"), *rows], delimiter=separator).encode())
    table = kprep.read(path, exact_text=True, types={"a": str, "b": str}).to_table()
    assert [tuple(row.values()) for row in table.to_pylist()] == rows
