"""A local Ray that talks to nothing but itself, for the benchmark and the tests."""

import contextlib
import logging
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

_ROOT = pathlib.Path(__file__).parent.parent
# The second makes Ray bind to loopback, and is read when Ray is imported.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def local_ray(cpus: int = 2) -> Iterator[Any]:
    """Starts a Ray of its own, gives the `ray` module, and shuts that Ray down afterwards."""
    if "ray" in sys.modules and any(os.environ.get(key) != _QUIET[key] for key in _QUIET):
        raise RuntimeError(f"Ray was imported before {list(_QUIET)} were set. Import it later.")
    os.environ.update(_QUIET)
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks cloud metadata addresses where it is running.
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, HOME=home, RAY_TMPDIR=home, PYTHONPATH=path):
            import ray
            import ray.data

            ray.init(
                address="local",
                num_cpus=cpus,
                object_store_memory=2**29,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
            try:
                ray.data.DataContext.get_current().enable_progress_bars = False
                logging.getLogger("ray.data").setLevel(logging.ERROR)
                yield ray
            finally:
                ray.shutdown()
