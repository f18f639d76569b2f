"""The sketch of the values that were seen."""

import numpy as np
import pyarrow as pa
import pytest

from kprep.stats import table
from kprep.stats.sketch import SLOTS, ValueSketch, token_hashes

pytestmark = pytest.mark.once(on="torch")


def sketch(values):
    return ValueSketch.of(token_hashes(pa.array(values)), np.ones(len(values)))


def test_hashes_stay_as_saved_files_know_them():
    def mixed(x):
        x = x * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def by_hand(text):
        total = sum((mixed(place) | 1) * byte for place, byte in enumerate(text, 1))
        return mixed(total + len(text)) >> 11

    texts = [b"skipped", b"", b"\0", b"ab", b"ba", b"-41", b"\xff" * 300]
    assert token_hashes(pa.array(texts)[1:]).tolist() == list(map(by_hand, texts[1:]))
    assert token_hashes(pa.array([-41])).tolist() == [by_hand(b"-41")]


@pytest.mark.parametrize("count", [0, 10_000, 400_000])
def test_a_seen_value_is_never_new_and_the_text_stays_small(count):
    seen = sketch(np.arange(count))
    text = seen.slots_text()
    assert len(text) < min(120_000, 100 + 2 * count)
    restored = ValueSketch.from_text(text)
    assert not restored.lacks(token_hashes(pa.array(np.arange(count)))).any()
    new = restored.lacks(token_hashes(pa.array(np.arange(10**6, 10**6 + 20_000))))
    assert new.mean() == pytest.approx(restored.free_share, abs=0.015)
    assert restored.free_share == pytest.approx(np.exp(-count / SLOTS), abs=0.005)


def test_merged_parts_equal_the_whole_also_past_the_cap(monkeypatch):
    monkeypatch.setattr(table, "MOST_REPORTED_TOKENS", 100)
    values, state = np.arange(60_000), table.CappedCounts()
    for part in np.split(values, 3):
        state.merge(table.CappedCounts().update(part))
    tally = state.tally()
    assert len(tally.tokens) == 20_000
    whole = ValueSketch.of(token_hashes(tally.tokens), tally.counts[:, 0]).merged(state.uncounted)
    np.testing.assert_array_equal(whole.slots, sketch(values).slots)
    np.testing.assert_array_equal(whole.counts, sketch(values).counts)
