"""StringCleaning and StringSplitting, against Python's own strings."""

import random
import unicodedata

import numpy as np
import onnxruntime
import pytest

import kprep
from kprep import FeatureSpace as make
from kprep.plan import ON_COLUMNS

from helpers import adapted, arr, in_graph

# Letters with marks in any order, Korean letters, pairs of base letters, and odd spaces.
LETTERS = [*"aAoOsSßİıΑαΣςǅﬁ㎒Ａ¨北😀한ếᾂ \t\u00a0\u3000\u1112\u1161\u11ab\u09c7\u09be\u0915\u093c"]
MARKS = [*"\u0300\u0301\u0302\u0307\u0313\u031b\u0323\u0327\u0344"]
DRAW = random.Random(0)
TEXTS = ["".join(DRAW.choices(LETTERS + MARKS * 3, k=DRAW.randrange(8))) for _ in range(3000)]


def cleaned(layer, texts):
    return ON_COLUMNS.run(layer.plan, texts).values.tolist()


@pytest.mark.once
def test_the_form_is_pythons_nfkc_for_every_character_and_for_piles_of_marks():
    every = [chr(n) for n in range(0x30000) if unicodedata.category(chr(n)) not in ("Cs", "Cn")]
    texts = [*TEXTS, *every, "α\u0345\u0313\u0300", "\u0301"]
    got = cleaned(kprep.StringCleaning(case=False, spaces=False), texts)
    assert got == [unicodedata.normalize("NFKC", text) for text in texts]


@pytest.mark.once
def test_case_and_spaces_are_folded_as_python_folds_them():
    got = cleaned(kprep.StringCleaning(unicode=False), TEXTS)
    assert got == [" ".join(text.casefold().split()) for text in TEXTS]
    spellings = [" Café  Straße", "CAFE\u0301\u00a0STRASSE\n", "ｃａｆé strasse"]
    assert set(cleaned(kprep.StringCleaning(), spellings)) == {"café strasse"}


@pytest.mark.once
def test_graphs_clean_alike(tmp_path):
    layer = kprep.StringCleaning()
    wanted = cleaned(layer, TEXTS)
    assert [x.decode() for x in in_graph(layer, TEXTS).numpy()] == wanted
    kprep.onnx.export(layer, tmp_path / "clean.onnx", ["a"])
    session = onnxruntime.InferenceSession(tmp_path / "clean.onnx")
    assert session.run(None, {"input": np.array(TEXTS, object)})[0].tolist() == wanted


def test_lists_are_split_trimmed_and_without_empty_items():
    texts = ["".join(DRAW.choices("ab北|| \u00a0", k=DRAW.randrange(9))) for _ in range(300)]
    wanted = [[x.strip().encode() for x in text.split("|") if x.strip()] for text in texts]
    assert in_graph(kprep.StringSplitting("|"), texts).to_list() == wanted
    assert kprep.StringSplitting("|")([*texts, None]).to_list() == [*wanted, []]
    with pytest.raises(ValueError, match="one character"):
        kprep.StringSplitting(", ")


def test_a_feature_learns_its_vocabulary_from_cleaned_items(tmp_path):
    table = {
        "genres": ["Comedy|Drama", " drama ", None, "DRAMA|drama"],
        "city": ["A", "a", None, ""],
    }
    steps = kprep.StringCleaning(unicode=False), kprep.StringSplitting("|")
    features = {
        "genres": make.string_categorical(output_mode="count").after(*steps),
        "city": make.count_encoded(measure="count").after(kprep.StringCleaning(unicode=False)),
    }
    space = adapted(make(features), table)
    names = ["city", "genres=[UNK]", "genres=drama", "genres=comedy"]
    assert space.get_feature_names_out().tolist() == names
    wanted = [[2, 0, 1, 1], [2, 0, 1, 0], [1, 0, 0, 0], [1, 0, 2, 0]]
    assert arr(space(table)).tolist() == wanted
    assert space.summary()["genres"]["encoding"] == "cleaned, split, category"
    assert space.check({"genres": ["Drama|War"], "city": ["b"]})["genres"]["new_unknown"] == 0.5
    model = kprep.Model(space.get_inputs(), space.get_encoded_features())
    assert model.predict(table, verbose=0).tolist() == wanted
    kprep.onnx.export(space, tmp_path / "space.onnx", table, nullable=["city"])
