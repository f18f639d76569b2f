"""Reads a `keras.utils.PyDataset`, and tells it where each epoch begins and ends."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import keras

from kprep.data.batches import length_of


@dataclass
class PyDatasetReader:
    """An epoch is one pass over the dataset, or `steps` batches of a pass that goes on."""

    dataset: keras.utils.PyDataset
    steps: int | None
    owner: str
    _is_begun: bool = False
    _is_complete: bool = False

    def one_pass(self, order_of: Callable[[int], Iterable[int]]) -> Iterator[object]:
        """The batches, in the order that `order_of` gives for their count."""
        self._begin_epoch()
        count = length_of(self.dataset)
        for number, index in enumerate(itertools.count() if count is None else order_of(count), 1):
            self._begin_epoch()
            try:
                batch = self.dataset[index]
            except StopIteration as error:
                if count is None and self.steps is None:
                    break
                raise stopped_early(self.dataset, index, self.owner) from error
            self._is_complete = number == count or bool(self.steps and number % self.steps == 0)
            yield batch
        self.end_epoch()

    def _begin_epoch(self) -> None:
        # Keras may read a batch and start over, which is no new epoch.
        if self._is_complete:
            self.end_epoch()
        if not self._is_begun:
            self.dataset.on_epoch_begin()
            self._is_begun = True

    def end_epoch(self) -> None:
        was_begun, self._is_begun, self._is_complete = self._is_begun, False, False
        if was_begun:
            self.dataset.on_epoch_end()


def stopped_early(dataset: keras.utils.PyDataset, index: int, owner: str) -> ValueError:
    return ValueError(
        f"{owner} got a {type(dataset).__name__} that raised StopIteration for batch {index}, "
        "which would drop the rest of the data. Mend its __getitem__, or its length."
    )
