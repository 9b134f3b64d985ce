"""Run numbered tasks in this process, and hand the rest to joblib's worker processes once that pays.

Each task draws its random numbers from its own number, so the results do not depend on where it runs.
"""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from numbers import Integral
from typing import Any
from uuid import UUID, uuid4

import numpy as np

from esteq._packing import packed
from esteq._progress import progress
from esteq._types import Array
from esteq.errors import InputError
from esteq.system.pool import single_threaded_blas

START_UP = 2.5  # seconds of work that repay starting the workers, which joblib then keeps for later jobs
WORTHWHILE = 0.3  # seconds of work that repay sending a job to workers that have started
_TIMED = 3  # tasks that are timed first; the very first may include one-off costs, and is not counted
_BATCH = 0.1  # seconds of work in one message

_forgone = 0.0  # seconds of work that workers would have shared, had they been started
_loaded: dict[UUID, Callable[[int], Any] | None] = {}  # in a worker, its latest job


def run_all(task: Callable[[int], Any], count: int, workers: int | None, label: str) -> list[Any]:
    """`task(i)` for each i below `count`, on up to `workers` processes; None is all cores.

    Whatever a worker cannot finish is run here, so that an error has its own traceback.
    """
    global _forgone
    if workers is not None and not (isinstance(workers, Integral) and workers >= 1):
        raise InputError(f"workers must be 1 or more, or None to use every core; got {workers!r}.")
    results: list[Any] = []
    may_share, spent = workers != 1 and not _loaded, 0.0
    with progress(label, count) as advance, single_threaded_blas():
        while (done := len(results)) < count:
            pace = spent / max(done - 1, 1)
            left = pace * (count - done)
            is_timed = done > _TIMED or spent > START_UP
            if may_share and is_timed and left > max(WORTHWHILE, START_UP - _forgone):
                may_share, _forgone = False, math.inf
                for batch in _on_workers(task, results[0], range(done, count), pace, workers):
                    results += batch
                    advance(len(batch))
                continue
            started = time.perf_counter()
            results.append(task(done))
            spent += time.perf_counter() - started if done else 0.0
            advance(1)
    if may_share and spent > WORTHWHILE:
        _forgone += spent
    return results


def _on_workers(
    task: Callable[[int], Any], first: Any, numbers: range, pace: float, workers: int | None
) -> Iterator[list[Any]]:
    """The results in order, by batch. They stop early if the task cannot leave this process, or a worker dies."""
    import joblib

    if (size := workers or joblib.cpu_count()) == 1:
        return
    try:  # as an array, which joblib sends once through shared memory if it is large
        job = np.frombuffer(packed((task, joblib.hash(first))), np.uint8)
    except (pickle.PicklingError, TypeError, OSError, AssertionError):
        return
    name, length = uuid4(), max(1, min(int(_BATCH / pace), len(numbers) // (4 * size)))
    batches = [numbers[start : start + length] for start in range(0, len(numbers), length)]
    with joblib.parallel_config("loky", inner_max_num_threads=1), suppress(BrokenExecutor):
        parallel = joblib.Parallel(size, batch_size=1, return_as="generator")
        found = parallel(joblib.delayed(_work)(name, job, batch) for batch in batches)
        for values, batch in zip(found, batches, strict=True):
            yield [task(number) for number in batch] if values is None else pickle.loads(values)


def _work(name: UUID, job: Array, batch: range) -> bytes | None:
    """The results of a batch, or None if they have to be found at home."""
    import joblib

    with suppress(Exception):
        if name not in _loaded:
            _loaded.clear()
            _loaded[name] = None
            task, expected = pickle.loads(job.data)
            if joblib.hash(task(0)) == expected:  # a worker's modules may differ from its parent's
                _loaded[name] = task
        if (task := _loaded[name]) is not None:
            return packed([task(number) for number in batch], by_value=False)
    return None
