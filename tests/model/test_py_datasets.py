import keras
import numpy as np
import pytest

import kprep


class Logged(keras.utils.PyDataset):
    """Each label is the number of epochs that have ended."""

    def __init__(self, count, stops_at=None):
        super().__init__()
        self.count, self.stops_at, self.events = count, stops_at, ""

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        if index == self.stops_at:
            raise StopIteration
        return np.zeros((2, 1)), np.full(2, self.events.count(")"), "float32")

    def on_epoch_begin(self):
        self.events += "("

    def on_epoch_end(self):
        self.events += ")"


def zero_model(**options):
    model = kprep.Sequential([kprep.Rescaling(1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae", **options)
    return model


@pytest.mark.parametrize(("count", "at_once"), [(1000, 1), (6, 1), (None, 1), (1000, 2)])
def test_each_epoch_of_a_few_steps_is_announced_between_its_batches(count, at_once):
    data, model = Logged(count), zero_model(steps_per_execution=at_once)
    history = model.fit(data, epochs=4, steps_per_epoch=3, verbose=0).history
    assert history["loss"] == [0, 1, 2, 3]
    assert data.events == "()" * 4


def test_a_few_steps_of_validation_and_prediction_end_their_epochs():
    data, model = Logged(100), zero_model()
    model.fit(Logged(2), validation_data=data, validation_steps=3, epochs=2, verbose=0)
    assert data.events == "()" * 2
    assert len(model.predict(data, steps=3, verbose=0)) == 6
    assert data.events == "()" * 3


@pytest.mark.parametrize("stops_at", [0, 3])
def test_stop_iteration_inside_a_dataset_is_an_error(stops_at):
    model = zero_model()
    for run in (model.fit, model.evaluate, model.predict):
        with pytest.raises(ValueError, match=f"Logged that raised StopIteration.* {stops_at}"):
            run(Logged(5, stops_at), verbose=0)
    with pytest.raises(ValueError, match="StopIteration"):
        model.predict(Logged(None, stops_at), steps=5, verbose=0)


def test_stop_iteration_ends_a_dataset_that_has_no_other_end():
    assert len(zero_model().predict(Logged(None, 3), verbose=0)) == 6
