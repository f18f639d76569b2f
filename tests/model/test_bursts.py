"""Steps in bursts. The oracle is Keras's own loop, which a callback that hears batches keeps."""

import keras
import numpy as np
import pytest
from keras import layers
from keras.callbacks import LambdaCallback

import kprep
from kprep.model import bursts, xla_steps

from helpers import arr

# Two full bursts, then one of a full batch and a short one.
ROWS, BATCH, STEPS = 30, 4, 8
IDS = np.arange(ROWS) % 7 * 20
LABELS = {"a": np.linspace(-1, 1, ROWS), "b": np.arange(ROWS) % 2}


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """Makes the bursts short, and lists the rows of each."""
    rows, cut = [], bursts.Bursts._cut

    def noting(self, batch):
        burst = cut(self, batch)
        rows.append(burst.row_count)
        return burst

    monkeypatch.setattr(bursts, "_MOST_STEPS", 3)
    monkeypatch.setattr(xla_steps, "_MOST_STEPS_AHEAD", 3)
    monkeypatch.setattr(bursts.Bursts, "_cut", noting)
    return rows


def model_of(dropout=0.0, **options):
    keras.utils.set_random_seed(0)
    start = keras.Input((), dtype="int64")
    x = layers.Dense(3, "tanh")(kprep.CategoryEncoding(200, "one_hot")(start))
    x = layers.Dropout(dropout)(layers.BatchNormalization()(x))
    model = kprep.Model(start, {name: layers.Dense(1, name=name)(x) for name in LABELS})
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    model.compile(keras.optimizers.SGD(rate), dict.fromkeys(LABELS, "mse"), **options)
    return model


class Epochs(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_epoch_end(self, epoch, logs):
        self.seen.append((self.params, int(self.model.optimizer.iterations.numpy())))


def steps_of(model):
    return int(model.optimizer.iterations.numpy())


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_bursts_train_as_single_steps_do(dropout, taken):
    results = []
    for listeners in ([], [keras.callbacks.TerminateOnNaN()]):
        model, epochs = model_of(dropout), Epochs()
        options = {"epochs": 2, "sample_weight": np.linspace(0, 1, ROWS), "verbose": 0}
        history = model.fit(IDS, LABELS, BATCH, callbacks=[epochs, *listeners], **options).history
        results.append((epochs.seen, history, [arr(x) for x in model.weights]))
    (seen, history, weights), want = results
    assert taken == [12, 12, 6] * 2
    assert seen == want[0] == [({"verbose": 0, "epochs": 2, "steps": STEPS}, n) for n in (8, 16)]
    assert history == {name: pytest.approx(values, 1e-4) for name, values in want[1].items()}
    for ours, theirs in zip(weights, want[2], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.only("tensorflow")
def test_xla_runs_a_burst_as_one_loop(monkeypatch):
    loops, looped = [], xla_steps._looped
    monkeypatch.setattr(xla_steps, "_looped", lambda step: loops.append(step) or looped(step))
    model = model_of()
    model.fit(IDS, LABELS, BATCH, epochs=2, verbose=0)
    assert (len(loops), model.train_function._may_compile, steps_of(model)) == (1, True, 16)


def test_the_progress_bar_and_a_callbacks_own_training_count_true_steps(taken, capsys, tmp_path):
    model = model_of()
    whole = LambdaCallback(on_epoch_end=lambda *_: model.train_on_batch(IDS, LABELS))
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "m.weights.h5", save_weights_only=True)
    model.fit(IDS, LABELS, BATCH, callbacks=[whole, saving], verbose=1)
    shown = capsys.readouterr().out
    assert (taken, steps_of(model)) == ([12, 12, 6], STEPS + 1)
    assert "3/8" in shown
    assert "8/8" in shown


@pytest.mark.once(on="torch")
@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_epoch": STEPS},
        {"shuffle": "batch"},
        {"callbacks": [LambdaCallback(on_train_batch_begin=lambda batch, logs: None)]},
        {"callbacks": keras.callbacks.CallbackList([])},
    ],
    ids=["steps", "shuffle", "hook", "list"],
)
def test_keras_keeps_its_loop_where_batches_matter(options, taken):
    model = model_of()
    # Keras sets this only where it makes the list of callbacks.
    model.history = None
    model.fit(IDS, LABELS, BATCH, verbose=0, **options)
    assert (taken, steps_of(model)) == ([], STEPS)


def test_an_error_in_a_burst_leaves_the_model_whole(monkeypatch):
    model = model_of()
    with monkeypatch.context() as patch:
        patch.setattr(bursts._Burst, "batches", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.fit(IDS, LABELS, BATCH, verbose=0)
    before = steps_of(model)
    assert np.isfinite(model.train_on_batch(IDS, LABELS)).all()
    assert steps_of(model) == before + 1
