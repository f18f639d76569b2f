"""Shares blocks of NumPy work among a few threads."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kprep.process import in_worker

Block = TypeVar("Block")
# More threads than this gain nothing, as memory is the limit.
_THREADS = min(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2)
_WORTH_SHARING = 4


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


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, thread_name_prefix="kprep")
