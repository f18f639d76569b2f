"""Shares blocks of NumPy work among a few threads."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kprep.process import in_worker

Block = TypeVar("Block")
Result = TypeVar("Result")
# More threads than this gain nothing, as memory is the limit.
_THREADS = min(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2)
_WORTH_SHARING = 4
# On fewer rows, NumPy's calls are so short that threads only wait for each other.
ROWS_WORTH_THREADS = 2**15


def for_each_block(work: Callable[[Block], None], blocks: Sequence[Block]) -> None:
    """Calls `work` on each block. Of several errors, it raises that of the first block."""
    # One iterator for all threads, so that one which is held up does not hold up the rest.
    left = iter(list(enumerate(blocks)))
    errors: dict[int, Exception] = {}

    def drain() -> None:
        for index, block in left:
            try:
                work(block)
            except Exception as error:
                errors[index] = error
            if errors:
                return

    helpers = []
    if len(blocks) >= _WORTH_SHARING and not in_worker():
        # The pool takes no work once the main thread has ended.
        with contextlib.suppress(RuntimeError):
            for _ in range(_THREADS - 1):
                helpers.append(_pool().submit(drain))
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    if errors:
        raise errors[min(errors)]


def map_columns(
    work: Callable[[Block], Result], columns: Sequence[Block], rows: int
) -> list[Result]:
    """The result of `work` on each of `columns`, in threads if they have enough `rows`."""
    if rows < ROWS_WORTH_THREADS:
        return [work(column) for column in columns]
    results: dict[int, Result] = {}
    places = range(len(columns))
    for_each_block(lambda at: results.__setitem__(at, work(columns[at])), places)
    return [results[at] for at in places]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, thread_name_prefix="kprep")
