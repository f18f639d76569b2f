import pytest

from kprep import IntegerLookup, StringLookup, TextVectorization

from helpers import lists

pytestmark = pytest.mark.once
TOKENS = ["café", "a b", "x\u2028y"]


def saved(folder, data):
    path = folder / "vocabulary.txt"
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("blank_lines", [0, 1, 3])
@pytest.mark.parametrize("front", [[], ["", "[UNK]"]])
def test_a_file_gives_the_ids_of_the_same_list(tmp_path, encoding, newline, blank_lines, front):
    text = newline.join(front + TOKENS) + newline * blank_lines
    layer = StringLookup(vocabulary=saved(tmp_path, text.encode(encoding)), mask_token="")
    assert layer.get_vocabulary() == ["", "[UNK]", *TOKENS]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_stated_encoding(tmp_path, encoding):
    path = saved(tmp_path, "a\ncafé\n".encode(encoding))
    assert lists(StringLookup(vocabulary=str(path), encoding=encoding)(["café", "a"])) == [2, 1]
    with pytest.raises(ValueError, match=r"line \d of .*state its encoding"):
        StringLookup(vocabulary=path)


def test_integers_as_spreadsheets_write_them(tmp_path):
    path = saved(tmp_path, f"-1\r\n7\r\n +8 \r\n9.0\r\n{2**63 - 1}\r\n \r\n".encode("utf-8-sig"))
    assert IntegerLookup(vocabulary=path).get_vocabulary() == [-1, 7, 8, 9, 2**63 - 1]


def test_a_last_line_of_spaces_is_blank_unless_it_is_a_character(tmp_path):
    for data, want in ((b"ab\ncd\n \n   \n", ["ab", "cd"]), (b"a\nb\n \n", ["a", "b", " "])):
        assert StringLookup(vocabulary=saved(tmp_path, data)).get_vocabulary(False) == want


def test_idf_weights_go_with_a_file(tmp_path):
    path = saved(tmp_path, b"a\nb\n")
    layer = TextVectorization(output_mode="tf_idf", vocabulary=path, idf_weights=[1, 3])
    assert lists(layer(["b b ?x"])) == [[2, 0, 6]]


@pytest.mark.parametrize(
    ("layer", "data", "message"),
    [
        (StringLookup, b"a\n\nb\n", "blank token on line 2"),
        (StringLookup, b"a\nb\na\n", "on line 1 of .* and on line 3"),
        (StringLookup, b"a\nb\xe9\n", "line 2 of .* not utf-8"),
        (StringLookup, b"a\nb \n", "'b ' on line 2 .* ends in a space"),
        (StringLookup, b"\n\n", "empty vocabulary"),
        (TextVectorization, b"[UNK]\na\n", "line 1"),
        (IntegerLookup, b"id\n1\n", "'id' on line 1"),
        (IntegerLookup, b"1\n1.000\n", "line 2"),
        (IntegerLookup, b"1\n9.78E+12\n", "line 2"),
        (IntegerLookup, b"9223372036854775808\n", "64-bit"),
    ],
)
def test_an_error_names_the_line_and_the_cause(tmp_path, layer, data, message):
    with pytest.raises(ValueError, match=message):
        layer(vocabulary=saved(tmp_path, data))


def test_a_path_that_is_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent.txt"):
        with pytest.raises(ValueError, match="cannot read the vocabulary file"):
            StringLookup(vocabulary=path)
