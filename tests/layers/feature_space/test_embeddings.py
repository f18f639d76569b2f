"""`FeatureSpace.embedding`, against rows picked from the table by hand."""

import pickle

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest

import kprep

from helpers import adapted, arr, compiled, native

make = kprep.FeatureSpace
WATCHED = {
    "film": ["Up", "Heat", "Up", None],
    "seen": [[], ["Up", "Jaws", "Up"], ["Alien", "Heat", None, "Jaws", "Up"], None],
}


def film(**options):
    return make.embedding(make.string_categorical(), table="films", **options)


def films(mode, **options):
    return make.embedding(make.string_categorical(output_mode=mode), table="films", **options)


def watched_space(seen=None, output_mode="dict"):
    features = {"film": film(dim=3), "seen": seen or film(history=3)}
    return adapted(make(features, output_mode), WATCHED)


def vectors_of(space, name="films"):
    table = space.get_embeddings(name).to_pydict()
    return dict(zip(table["token"], np.float32(table["vector"]), strict=True))


def assert_close(got, want):
    assert arr(got).shape == np.shape(want)
    np.testing.assert_allclose(arr(got), want, rtol=1e-5, atol=1e-6)


def test_features_of_one_table_share_its_vocabulary_and_weights():
    space = watched_space()
    rows = vectors_of(space)
    # By their counts in both columns together.
    assert list(rows) == ["[UNK]", "Up", "Jaws", "Heat", "Alien"]
    assert [tuple(x.shape) for x in space.trainable_weights] == [(5, 3)]
    got = space({"film": ["Jaws", "Dune", None], "seen": [["Jaws"], ["Dune"], []]})
    assert_close(got["film"], [rows["Jaws"], rows["[UNK]"], rows["[UNK]"]])
    assert_close(arr(got["seen"])[:2, 0], arr(got["film"])[:2])


def test_a_history_is_the_last_items_in_order():
    space = watched_space()
    rows, none = vectors_of(space), np.zeros(3)
    heat, jaws, up = (rows[name] for name in ("Heat", "Jaws", "Up"))
    assert_close(space(WATCHED)["seen"], [[none] * 3, [up, jaws, up], [heat, jaws, up], [none] * 3])
    assert_close(space({"film": "Up", "seen": ["Heat", None, "Up"]})["seen"], [heat, up, none])


@pytest.mark.parametrize(
    ("mode", "combiner", "factors"),
    [
        ("multi_hot", "mean", (1 / 2, 1 / 2)),
        ("multi_hot", "sum", (1, 1)),
        ("count", "mean", (2 / 3, 1 / 3)),
        ("count", "sqrtn", (2 / 3**0.5, 1 / 3**0.5)),
    ],
)
def test_a_list_is_pooled(mode, combiner, factors):
    space = watched_space(films(mode, combiner=combiner))
    rows = vectors_of(space)
    want = factors[0] * rows["Up"] + factors[1] * rows["Jaws"]
    for other in ([], [None] * 4):
        got = space({"film": ["Up", "Up"], "seen": [["Up", "Jaws", None, "Up"], other]})
        assert_close(got["seen"], [want, np.zeros(3)])


def test_every_kind_is_joined_in_the_order_of_the_names():
    table = pd.DataFrame({"a": [1.0, 5.0], "b": ["x", "y"], "c": [7, 2**40], "d": ["no way", ""]})

    def new_space(wrap, mode, text):
        features = {
            "a": wrap(make.float_discretized(bin_boundaries=[3])),
            "b": make.string_categorical(),
            "c": wrap(make.integer_hashed(5)),
            "d": text,
        }
        crosses = [wrap(make.cross(("a", "b"), 7)), make.cross(("b", "c"), 4)]
        return adapted(make(features, mode, crosses), table)

    words = make.embedding(make.text(output_mode="int"), 2)
    space = new_space(lambda x: make.embedding(x, 2), "concat", words)
    hot = {k: arr(x) for k, x in new_space(lambda x: x, "dict", make.text())(table).items()}
    rows = {name: arr(layer.embeddings) for name, layer in space.tables.items()}
    want = [hot["a"] @ rows["a"], hot["b"], hot["c"] @ rows["c"]]
    want += [[rows["d"][2:].mean(0), [0, 0]], hot["a_X_b"] @ rows["a_X_b"], hot["b_X_c"]]
    assert_close(space(table), np.concatenate(want, 1))
    assert_close(kprep.Sequential([space]).predict(table, verbose=0), np.concatenate(want, 1))
    names = space.get_feature_names_out().tolist()
    assert (len(names), names[:4]) == (15, ["a#0", "a#1", "b=[UNK]", "b=y"])
    report = space.summary()["c"]
    assert (report["encoding"], report["width"]) == ("hashed, embedded", 2)


@pytest.mark.once
def test_the_default_width_follows_the_vocabulary():
    bins = {"a": 2, "b": 100, "c": 5000}
    space = make({name: make.embedding(make.integer_hashed(n)) for name, n in bins.items()})
    assert [table.output_dim for table in space.tables.values()] == [2, 21, 64]


@pytest.mark.parametrize("kind", ["integer_hashed", "string_hashed"])
def test_several_hashes_tell_apart_more_values_than_there_are_rows(kind):
    values = [n * 10**12 if kind == "integer_hashed" else f"user{n}" for n in range(300)]
    space = make({"user": make.embedding(getattr(make, kind)(64), 64, hashes=3)})
    space.tables["user"].set_weights([np.eye(64)])
    counts = arr(space({"user": values}))
    assert (counts.sum(1) == 3).all()
    assert len(np.unique(counts, axis=0)) >= 295
    assert counts.sum(0).min() >= 3
    assert_close(space.get_embeddings("user", values[:5])["vector"].to_pylist(), counts[:5])


@pytest.mark.once
def test_several_hashes_are_splitmix64_of_the_fingerprint():
    def mixed(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    wide = int(keras.layers.Hashing(2**62)(["Oslo"])[0]) + 1
    ids = [mixed((wide + n * 0x9E3779B97F4A7C15) % 2**64) % 11 for n in (1, 2)]
    space = make({"city": make.embedding(make.string_hashed(11), 2, hashes=2)})
    assert_close(space({"city": "Oslo"}), arr(space.tables["city"].embeddings)[ids].sum(0))


def test_pretrained_vectors_go_to_their_tokens():
    space = watched_space()
    before = vectors_of(space)
    given = {"Heat": [1, 2, 3], "Dune": [4, 4, 4], "[UNK]": np.zeros(3)}
    assert space.set_embeddings("films", given) == 2
    got = space({"film": ["Heat", "Dune", "Up"], "seen": [[]] * 3})["film"]
    assert_close(got, [[1, 2, 3], [0, 0, 0], before["Up"]])
    table = space.get_embeddings("seen")
    for form in (table, table.to_pandas(), pl.from_arrow(table)):
        other = watched_space()
        assert other.set_embeddings("film", form[::-1]) == 5
        assert other.get_embeddings("films").equals(table)
    asked = space.get_embeddings("seen", ["Heat", None]).to_pylist()
    assert asked == [{"token": "Heat", "vector": [1, 2, 3]}, {"token": None, "vector": [0, 0, 0]}]


@pytest.mark.once
@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({"Up": [1, 2]}, r"dim=3, but got vectors of shape \(1, 2\)"),
        ({"Up": [1, 2, 3], "Heat": [1]}, "vectors of shape"),
        ({"up": [1, 2, 3]}, "no vector for any of its tokens"),
        ({7: [1, 2, 3]}, "string tokens"),
        ({"Up": [1, 2, 3], "Heat": [1, None, 3]}, "not finite"),
        (pd.DataFrame({"token": ["Up", "Up"], "vector": [[1, 2, 3]] * 2}), "several vectors"),
        (np.zeros((5, 3)), "a dict of vectors by token"),
    ],
)
def test_bad_vectors_leave_the_table_alone(vectors, message):
    space = watched_space()
    before = space.get_embeddings("films")
    with pytest.raises((ValueError, TypeError), match=f"table 'films', .*{message}"):
        space.set_embeddings("films", vectors)
    assert space.get_embeddings("films").equals(before)


@pytest.mark.parametrize("new", [["Jaws"] * 2 + ["Up", "Dune", "Tron"], ["Dune", "Up"]])
def test_tokens_keep_their_rows_through_another_adapt(new):
    space = watched_space()
    before = vectors_of(space)
    space.adapt({"film": new, "seen": [[]] * len(new)})
    after = vectors_of(space)
    assert set(after) == {"[UNK]", *new}
    assert len(space.weights) == 1
    assert_close(space({"film": "Up", "seen": []})["film"], before["Up"])
    assert_close(after["[UNK]"], before["[UNK]"])


@pytest.mark.once
def test_a_table_in_a_model_keeps_its_size():
    space = watched_space()
    space.get_encoded_features()
    with pytest.raises(ValueError, match="is in a model"):
        space.adapt({"film": ["Up"], "seen": [[]]})


@pytest.mark.once
def test_features_serve_two_spaces_and_from_data():
    features = {"film": film(dim=2), "seen": films("multi_hot")}
    first = adapted(make(features), WATCHED)
    second = make.from_data({"film": ["Dune"], "seen": [["Tron"]], "age": [3.5]}, features)
    assert len(vectors_of(first)) == 5
    assert set(vectors_of(second)) == {"[UNK]", "Dune", "Tron"}


@pytest.mark.once
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make.embedding(make.float()), "gives no ids"),
        (lambda: make.embedding(make.text()), 'output_mode="int"'),
        (lambda: make.embedding(film()), "no embedding yet"),
        (lambda: film(dim=0), "dim=0"),
        (lambda: film(hashes=2), "not hashed"),
        (lambda: make.embedding(make.cross(("a", "b"), 3), history=2), "no order"),
        (lambda: make({"a": film(history=2)}), 'output_mode="dict"'),
        (lambda: make({"a": film()}, sparse=True), "sparse matrix"),
        (lambda: make({"a": film(dim=2), "b": film(dim=3)}), "dim=2 and dim=3"),
        (
            lambda: make({"a": film(), "b": make.embedding(make.string_hashed(3), table="films")}),
            "'a' and 'b' one table, as their ids come from StringLookup and Hashing",
        ),
        (
            lambda: make({"a": film(), "films": make.embedding(make.string_categorical(9))}),
            r"differ in \['max_tokens'\]",
        ),
        (lambda: make({"a": film()}).get_embeddings("a"), "Call adapt first"),
        (lambda: watched_space().get_embeddings("user"), "no embedding 'user'"),
        (lambda: watched_space()({"film": [["Up"], []], "seen": [[], []]}), "'film', got lists"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_compiled_step_gives_the_same_histories_and_sets():
    def feature(mode, **options):
        return make.embedding(make.integer_categorical(output_mode=mode), 2, "ids", **options)

    features = {"last": feature("count", history=2), "all": feature("multi_hot").reading("last")}
    ids = np.array([[4, 9, 4], [1, 2, 3]], "int32")
    space = adapted(make(features, "dict"), {"last": ids})
    rows, got = vectors_of(space, "ids"), compiled(lambda x: space(x))({"last": native(ids)})
    assert_close(got["last"], [[rows[9], rows[4]], [rows[2], rows[3]]])
    assert_close(got["all"], [(rows[4] + rows[9]) / 2, (rows[1] + rows[2] + rows[3]) / 3])


def test_a_saved_space_keeps_its_vectors_and_what_is_frozen(tmp_path):
    space = watched_space()
    space.tables["films"].trainable = False
    space.save(tmp_path / "space.keras")
    for other in (
        keras.saving.load_model(tmp_path / "space.keras"),
        pickle.loads(pickle.dumps(space)),
    ):
        assert other.get_embeddings("films").equals(space.get_embeddings("films"))
        assert other.preprocessors["film"] is other.preprocessors["seen"]
        assert (len(other.weights), other.trainable_weights) == (1, [])
