import collections
import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kprep.stats import Moments, Quantiles, TokenCounts
from kprep.stats.quantiles import EXACT_VALUES

from helpers import any_int64

pytestmark = pytest.mark.once(on="torch")


def three_ways(make, batches):
    """One pass, a batch at a time, and a pickled state for each batch merged backwards."""
    whole = make().update([row for batch in batches for row in batch])
    stepwise = functools.reduce(lambda state, batch: state.update(batch), batches, make())
    parts = [pickle.loads(pickle.dumps(make().update(batch))) for batch in batches]
    return whole, stepwise, functools.reduce(lambda a, b: a.merge(b), parts[::-1], make())


def batches_of(rows):
    return st.lists(st.lists(rows, min_size=1, max_size=6), min_size=1, max_size=4)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("string", st.binary(max_size=1)), ("integer", any_int64 | st.integers(0, 3))],
)
@given(data=st.data())
def test_counts_equal_a_counter_however_they_are_gathered(kind, tokens, data):
    batches = data.draw(batches_of(st.lists(tokens | st.none(), max_size=4)))
    documents = [[t for t in row if t is not None] for batch in batches for row in batch]
    counts = collections.Counter(token for row in documents for token in row)
    want = [
        (token, n, sum(token in row for row in documents))
        for n, token in sorted(((n, token) for token, n in counts.items()), reverse=True)
    ]
    for state in three_ways(lambda: TokenCounts(kind, by_document=True), batches):
        ranked = state.ranked()
        assert list(zip(ranked.tokens.to_pylist(), *ranked.counts.T, strict=True)) == want
        assert state.documents == len(documents)
        assert state.seen - state.missing == counts.total()
        assert state.ranked(most=2).tokens.to_pylist() == [row[0] for row in want[:2]]


def test_memory_follows_distinct_values_not_rows():
    rng = np.random.default_rng(0)
    for state in (TokenCounts("integer"), Quantiles(), Moments()):
        for _ in range(600):
            state.update(rng.integers(0, 1000, 2000))
        assert len(pickle.dumps(state)) < 400_000


@given(batches_of(st.lists(st.floats(-1e6, 1e6) | st.none(), min_size=2, max_size=2)))
def test_moments_equal_numpy_however_they_are_gathered(batches):
    rows = np.ma.masked_invalid(np.array([row for batch in batches for row in batch], float))
    for state in three_ways(lambda: Moments((-1,)), batches):
        np.testing.assert_array_equal(state.count, rows.count(0))
        np.testing.assert_allclose(state.mean, rows.mean(0).filled(0), atol=1e-8)
        np.testing.assert_allclose(state.variance, rows.var(0).filled(0), 1e-9, 1e-6)


def test_a_constant_has_no_variance():
    state = Moments().update(np.full(3_000_001, 0.1))
    assert (state.mean, state.variance) == (0.1, 0)


@given(batches_of(st.integers(0, 9) | st.floats(-5, 5) | st.just(0)), st.integers(1, 8))
def test_boundaries_use_every_bin_however_they_are_gathered(batches, num_bins):
    values = np.array([value for batch in batches for value in batch], float)
    first, *others = (state.boundaries(num_bins) for state in three_ways(Quantiles, batches))
    assert all(other == first for other in others)
    used = len(np.unique(np.digitize(values, first)))
    assert used == len(first) + 1 == min(num_bins, len(np.unique(values)))


def test_a_heavy_value_takes_one_bin_and_the_others_share_the_rest():
    values = np.concatenate([np.arange(-300, 0), np.zeros(9200), np.arange(1, 601)])
    sizes = np.bincount(np.digitize(values, Quantiles().update(values).boundaries(10)))
    assert sizes.tolist() == [100, 100, 100, 9200, 100, 100, 100, 100, 100, 100]


@pytest.mark.parametrize("order", [np.sort, lambda x: x])
def test_past_the_exact_budget_ranks_stay_within_epsilon(order):
    values = order(np.random.default_rng(0).lognormal(size=12 * EXACT_VALUES))
    stepwise, merged = Quantiles(0.002), Quantiles(0.002)
    for batch in np.array_split(values, 37):
        stepwise.update(batch)
    for batch in np.array_split(values, 7):
        merged.merge(Quantiles(0.002).update(batch))
    for state in (stepwise, merged):
        assert not state.is_exact
        assert len(state.weighted()[0]) < len(values) / 5
        ranks = np.searchsorted(np.sort(values), state.boundaries(20)) / len(values)
        np.testing.assert_allclose(ranks, np.arange(1, 20) / 20, atol=0.002)


def test_unlike_states_do_not_merge():
    with pytest.raises(ValueError, match="same arguments"):
        TokenCounts("string").merge(TokenCounts("integer"))
    with pytest.raises(ValueError, match="same features"):
        Moments((-1,)).update([[1, 2]]).merge(Moments((-1,)).update([[1, 2, 3]]))


@pytest.mark.parametrize("lowest", [-128, 2**53 - 100, -(2**63)])
def test_close_integers_are_tallied_as_their_floats_are(lowest):
    steps = np.arange(1000) % 256
    values = (lowest + steps).astype("int8" if lowest == -128 else "int64")
    want = np.unique(values.astype("float64"), return_counts=True)
    np.testing.assert_array_equal(Quantiles().update(values).weighted(), want)


def test_a_states_arguments_are_checked():
    assert Moments(axis=1).update([[1, 5], [3, 7]]).mean.tolist() == [2, 6]
    with pytest.raises(ValueError, match="epsilon=0"):
        Quantiles(0)
    with pytest.raises(ValueError, match="kind='str'"):
        TokenCounts("str")
