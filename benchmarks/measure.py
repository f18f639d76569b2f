"""Times two ways to do one job, after checking that they agree."""

import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil

Job = Callable[[], Any]
_ROUNDS = 15
_SECONDS_A_ROUND = 0.1


def finish(result: Any) -> Any:
    # jax returns before it has computed.
    return result.block_until_ready() if hasattr(result, "block_until_ready") else result


def seconds(*jobs: Job, rounds: int = _ROUNDS) -> list[float]:
    """Each job's median time, scaled so that it keeps its median ratio to the first job's.

    The jobs take turns, and each ratio is taken within a round, as a shared machine's speed can
    halve for seconds at a time.
    """
    times = np.array([[_median_seconds(job) for job in jobs] for _ in range(rounds)])
    return (np.median(times[:, 0]) * np.median(times / times[:, :1], axis=0)).tolist()


def _median_seconds(job: Job) -> float:
    taken, deadline = [], time.perf_counter() + _SECONDS_A_ROUND
    while (start := time.perf_counter()) < deadline or not taken:
        finish(job())
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def resident_bytes(job: Job) -> tuple[int, int]:
    """The memory that the process holds before `job`, and at the most while it runs."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    # Sampled, as the system's own high-water mark may date from the imports or from the parent.
    def watch() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    result = finish(job())
    samples.append(process.memory_info().rss)
    done.set()
    watcher.join()
    del result
    return samples[0], max(samples)


def same_values(ours: Any, theirs: Any, atol: float = 1e-5) -> None:
    ours, theirs = map(keras.ops.convert_to_numpy, (ours, theirs))
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-6, atol=atol):
        raise AssertionError(f"The outputs differ:\n{ours}\n{theirs}")
    if ours.dtype.kind == "i":
        np.testing.assert_array_equal(ours, theirs)


def compare(
    case: str,
    ours: Job,
    theirs: Job,
    *,
    against: str = "Keras",
    check: Callable[[Any, Any], None] = same_values,
    floor: Job | None = None,
    floor_name: str = "np.full",
    rounds: int = _ROUNDS,
    once: bool = False,
) -> None:
    """Prints how many times faster `ours` is, and its time against `floor`, a barer job.

    With `once`, `theirs` takes too long to repeat, and its only run is timed.
    """
    start = time.perf_counter()
    want = finish(theirs())
    their_time = time.perf_counter() - start
    check(finish(ours()), want)
    floors = [floor] if floor else []
    if once:
        our_time, *floor_time = seconds(ours, *floors, rounds=rounds)
    else:
        our_time, their_time, *floor_time = seconds(ours, theirs, *floors, rounds=rounds)
    note = f"  {our_time / floor_time[0]:.2f} x the time of {floor_name}" if floor else ""
    report_ratio(case, our_time, their_time, against, note)


def report_ratio(
    case: str, ours: float, theirs: float, against: str = "Keras", note: str = ""
) -> None:
    report(case, f"{theirs / ours:7.1f} x {against}  ({ours * 1e3:.3f} ms){note}")


def report(case: str, result: str) -> None:
    print(f"  {case:56}{result}", flush=True)
