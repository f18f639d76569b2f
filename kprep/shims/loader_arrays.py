"""What a layer gives inside a torch `DataLoader`, where Keras's backend is not torch."""

from typing import Self, SupportsIndex

import numpy as np


class LoaderArray(np.ndarray):
    """A NumPy array with the one method that Keras calls on each part of a loader's batch."""

    # torch turns an array into a tensor only if its class names NumPy as its module.
    __module__ = "numpy"
    # So that arrays joined or computed from these are of this class too.
    __array_priority__ = 1.0

    def cpu(self) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return for_loader, (np.asarray(self),)


def for_loader(array: np.ndarray) -> np.ndarray:
    # torch would take strings of a subclass for numbers.
    return array if array.dtype.kind == "O" else array.view(LoaderArray)
