"""Whether this process is a data loader's worker, or one of several that train together."""

import inspect
import multiprocessing
import os
import sys
from types import FrameType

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


def has_tf_cluster() -> bool:
    """Whether tf.distribute runs on several workers, by the strategy in use or by TF_CONFIG."""
    distribute = sys.modules["tensorflow"].distribute
    resolver = distribute.get_strategy().cluster_resolver
    cluster = (resolver or distribute.cluster_resolver.TFConfigClusterResolver()).cluster_spec()
    return sum(cluster.num_tasks(job) for job in cluster.jobs if job in ("chief", "worker")) > 1


def has_peers() -> bool:
    """Whether other processes train the same model, each on its share of the batches."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch.distributed")
    if jax is not None and jax.distributed.is_initialized() and jax.process_count() > 1:
        return True
    if torch is not None and torch.is_available() and torch.is_initialized():
        return bool(torch.get_world_size() > 1)
    return has_tf_cluster()


def in_torch_loader() -> bool:
    """Whether a `DataLoader` is making a batch: in a worker, or for one of Keras's loops.

    A loader with no workers leaves no sign but its place among the callers.
    """
    if "torch.utils.data" not in sys.modules:
        return False
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "__next__" and _is_of(frame, "torch.utils.data")):
        frame = frame.f_back
    while frame and not _is_of(frame, "keras."):
        frame = frame.f_back
    return frame is not None or in_torch_worker()


def _is_of(frame: FrameType, package: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(package)
