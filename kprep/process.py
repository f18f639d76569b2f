"""Whether this process is a data loader's worker."""

import multiprocessing
import os
import sys

# The child of a fork may also be the first to import kprep.
_forked = (
    multiprocessing.parent_process() is not None
    and multiprocessing.get_start_method(allow_none=True) == "fork"
)


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def in_torch_worker() -> bool:
    loaders = sys.modules.get("torch.utils.data")
    return loaders is not None and loaders.get_worker_info() is not None


def in_worker() -> bool:
    """Whether to keep off thread pools: a fork inherits them without their threads, and hangs."""
    return _forked or in_torch_worker()
