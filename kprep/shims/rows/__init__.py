"""Reads and writes a few rows of a table, at a cost that does not grow with the table."""

import functools
import importlib

from kprep.shims.backend import Tensor


class RowAccess:
    """One framework's operations on rows. A table is the framework's own value of a variable."""

    def from_start(self, ids: Tensor, height: int) -> Tensor:
        """The ids, with each negative one replaced by that of the row so far from the end."""
        return ids + (ids < 0) * height

    def take(self, table: Tensor, ids: Tensor) -> Tensor:
        """The rows at `ids`, with a sparse gradient if the framework has those."""
        raise NotImplementedError

    def summed_by_id(self, gradient: Tensor, height: int) -> tuple[Tensor | None, Tensor]:
        """A sparse gradient's distinct ids, and a row for each. A dense one gives None and itself.

        Where shapes must be fixed, the ids are padded with `height` and the rows with zeros.
        """
        raise NotImplementedError

    def get(self, table: Tensor, ids: Tensor) -> Tensor:
        """The rows at ids from `summed_by_id`, with no gradient. Padding gives any row."""
        return self.take(table, ids)

    def put(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor | None:
        """Replaces rows at ids from `summed_by_id`. Gives the new table, or None if in place."""
        raise NotImplementedError

    def add(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor | None:
        """As `put`, but adds to the rows that are there."""
        return self.put(table, ids, self.get(table, ids) + rows)

    def is_one_of_many_replicas(self) -> bool:
        """Whether other replicas run this same step on other rows, and keep their own tables."""
        return False


@functools.cache
def row_access(framework: str) -> RowAccess:
    return importlib.import_module(f"kprep.shims.rows.{framework}").ACCESS
