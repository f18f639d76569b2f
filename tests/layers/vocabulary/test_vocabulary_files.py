import random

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
        (StringLookup, b"\xef\xbb\xbfa\nb\n\xe9\n", "line 3 of"),
        (StringLookup, b"\xef\xbb\xbfa\n\xef\xbb\xbfb\n", "byte order mark on line 2"),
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


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("fig\nyam\u00a0\n", 2),
        ("fig\u200b\nyam\n", 1),
        ("fig\n\u3000yam\n", 2),
        ("fig\n yam\n", 2),
        ("fig\nnew\u00a0york\n", 2),
        ("fig\nyam\ncafe\u0301\n", 3),
        ('"fig"\n"yam"\n', 1),
        ("fig;\nyam;\n", 1),
        ("fig\t31\nyam\t7\n", 1),
    ],
)
def test_stray_marks_are_kept_and_pointed_out(tmp_path, text, line):
    with pytest.warns(UserWarning, match=f"on line {line} of .*part of the token"):
        layer = StringLookup(vocabulary=saved(tmp_path, text.encode()))
    assert layer.get_vocabulary(False) == text.splitlines()


def test_a_path_that_is_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent.txt"):
        with pytest.raises(ValueError, match="cannot read the vocabulary file"):
            StringLookup(vocabulary=path)
    with pytest.raises(ValueError, match="holds a NUL"):
        StringLookup(vocabulary=f"{saved(tmp_path, b'a')}\0.bak")


@pytest.mark.parametrize("encoding", ["hex", "undefined"])
def test_a_codec_that_is_not_for_text(tmp_path, encoding):
    with pytest.raises(ValueError, match="StringLookup.*state its encoding"):
        StringLookup(vocabulary=saved(tmp_path, b"61"), encoding=encoding)


def test_none_stands_only_for_the_oov_ids_in_front():
    assert StringLookup(oov_token=None, vocabulary=[None, "a"]).get_vocabulary() == [None, "a"]
    with pytest.raises(ValueError, match="missing token"):
        StringLookup(oov_token=None, vocabulary=[None, None, "a"])


PIECES = [b"\n", b"\r", b"\0", b" ", b"\xff", b"\xfe", b"\xef\xbb\xbf", b"-", b".", b"7" * 30]


def try_fuzzed_file(rng, folder):
    """A file is refused by name, or each line of it is the token with that id."""
    layer = rng.choice([StringLookup, IntegerLookup, TextVectorization])
    tokens = ["12", "-5", "300"] if layer is IntegerLookup else TOKENS
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    data = bytearray(rng.choice(["\n", "\r\n", "\r"]).join(tokens).encode(encoding))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randint(0, 2)] = rng.choice([*PIECES, b"", rng.randbytes(1)])
    try:
        got = layer(vocabulary=saved(folder, data), name="fuzzed").get_vocabulary(False)
    except ValueError as error:
        assert "'fuzzed'" in str(error)
        return
    marks = {b"\xff\xfe\0\0": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
    encoding = next((name for mark, name in marks.items() if data.startswith(mark)), "utf-8-sig")
    lines = (folder / "vocabulary.txt").read_text(encoding).split("\n")
    want = lines[: len(got)]
    assert got == ([int(line.split(".")[0]) for line in want] if layer is IntegerLookup else want)
    assert not "".join(lines[len(got) :]).strip()


@pytest.mark.filterwarnings("ignore:.*part of the token")
def test_fuzzed_files(tmp_path):
    rng = random.Random(0)
    for _ in range(600):
        try_fuzzed_file(rng, tmp_path)
