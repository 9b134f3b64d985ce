"""Share numbered tasks between this process and worker processes.

A worker takes about a second to start. This process works meanwhile, and hands out tasks only to
workers that are ready, so no job is slower for having asked for them.
"""

from __future__ import annotations

import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from numbers import Integral
from typing import Any
from uuid import UUID, uuid4

from esteq._progress import progress
from esteq.dask.jobs import packed
from esteq.errors import InputError
from esteq.system.pool import single_threaded_blas

_BATCH = 0.03  # seconds of work in one message
_WORTHWHILE = 0.5  # seconds of work that justify workers
_IDLE = 120  # seconds after which an unused worker exits
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)

_pools: dict[tuple[int, int], Any] = {}
_pool_lock = threading.Lock()
_is_worker = False
_task: dict[UUID, Callable[[int], Any]] = {}  # a worker's latest


def run_all(task: Callable[[int], Any], count: int, workers: int | None, label: str) -> list[Any]:
    """`task(i)` for each i below `count`, on up to `workers` processes; None is all cores, if worthwhile.

    A batch that a worker cannot finish is run here, so that an error has its own traceback.
    """
    if workers is not None and not (isinstance(workers, Integral) and workers >= 1):
        raise InputError(f"workers must be 1 or more, or None to use every core; got {workers!r}.")
    results: list[Any] = [None] * count
    team, alone, done, pace = None, workers == 1 or _is_worker, 0, math.inf
    with progress(label, count) as advance, single_threaded_blas():

        def store(batch: range, values: list[Any] | None = None) -> None:
            results[batch.start : batch.stop] = values or map(task, batch)
            advance(len(batch))

        try:
            while done < count:
                size = max(1, min(int(_BATCH / pace), done, (count - done) // (2 * team.size if team else 1)))
                if team is not None:
                    for finished in team.finished():
                        store(*finished)
                    while team.has_room() and done + size < count:
                        team.submit(range(done, done + size))
                        done += size
                batch, started = range(done, min(done + size, count)), time.perf_counter()
                store(batch)
                done, pace = batch.stop, max((time.perf_counter() - started) / size, 1e-7)
                wanted = workers or (done > 3 and pace * (count - done) > _WORTHWHILE)
                if wanted and not alone and team is None:
                    team = _Team.start(task, results[0], workers)
                    alone = team is None
            for finished in team.finished(everything=True) if team else ():
                store(*finished)
        except BaseException:
            if team is not None:
                team.stop()
            raise
    return results


class _Team:
    """The workers of one job."""

    def __init__(self, job: bytes, size: int) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        self.job, self.size, self.key = job, size, (size, os.getpid())
        self.pending: dict[Future[Any], range] = {}
        self.name, self.broken = uuid4(), False
        self.owed = size - 1  # how many more messages carry the job, which holds the data
        with _pool_lock:
            if self.key not in _pools:
                _pools[self.key] = ProcessPoolExecutor(size - 1, timeout=_IDLE, env=_ONE_THREAD)
            self.pool = _pools[self.key]
        self.greetings = [self._send(range(0)) for _ in range(size - 1)]

    @classmethod
    def start(cls, task: Callable[[int], Any], first: Any, workers: int | None) -> _Team | None:
        """None where there is one core, or the task holds something that cannot leave this process."""
        import joblib

        size = min(workers or joblib.cpu_count(), 61)  # the most that Windows can wait on
        try:
            return cls(packed((task, joblib.hash(first))), size) if size > 1 else None
        except (pickle.PicklingError, TypeError, OSError, AssertionError):
            return None

    def _send(self, batch: range) -> Future[Any]:
        self.owed -= 1
        try:
            return self.pool.submit(_work, self.name, self.job if self.owed >= 0 else None, batch)
        except RuntimeError as error:  # a worker has died
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def has_room(self) -> bool:
        ready = [greeting for greeting in self.greetings if greeting.done()]
        self._check(ready)
        return not self.broken and len(self.pending) < 2 * len(ready)

    def _check(self, futures: Iterable[Future[Any]]) -> None:
        if any(future.exception() for future in futures):
            self.broken = True
            _pools.pop(self.key, None)

    def submit(self, batch: range) -> None:
        self.pending[self._send(batch)] = batch

    def finished(self, *, everything: bool = False) -> list[tuple[range, list[Any] | None]]:
        """The batches that have come back, each with its results, or None if it failed."""
        over = wait(self.pending, timeout=None if everything else 0).done
        self._check(over)
        back = [
            (self.pending.pop(future), None if future.exception() else future.result()) for future in over
        ]
        if any(values is None for _, values in back):
            self.owed = self.size
        return back

    def stop(self) -> None:
        _pools.pop(self.key, None)
        self.pool.shutdown(wait=False, kill_workers=True)


def _loaded(job: bytes) -> Callable[[int], Any]:
    """The task, once it has repeated the first result: a worker's modules may differ from its parent's."""
    import joblib

    task, expected = pickle.loads(job)
    if joblib.hash(task(0)) != expected:
        raise RuntimeError("The task gives another result in a worker.")
    return task


def _work(name: UUID, job: bytes | None, batch: range) -> list[Any] | None:
    """The results of a batch, or None if this worker has yet to be sent the job."""
    global _is_worker, _task
    _is_worker = True
    if job is not None and name not in _task:
        _task = {name: _loaded(job)}
    return list(map(_task[name], batch)) if name in _task else None
