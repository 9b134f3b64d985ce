"""Run blocks of rows on threads, and add their results in a fixed order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, reduce
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from esteq.system.allocator import raise_thresholds

T = TypeVar("T")

_CORES = os.cpu_count() or 1

raise_thresholds()


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _Blas:
    """One thread at a time holds BLAS to one thread, since threadpoolctl lets no other lift its limit."""

    def __init__(self) -> None:
        self._held, self._allowed = threading.Lock(), 1

    @contextmanager
    def single_threaded(self) -> Iterator[int]:
        """Yields the number of threads that BLAS was allowed, which the pool may use instead."""
        if not self._held.acquire(blocking=False):
            yield self._allowed
            return
        try:
            counts = filter(None, (library.num_threads for library in _controller().lib_controllers))
            self._allowed = min(counts, default=_CORES)  # Apple's BLAS does not say
            with _controller().limit(limits=1):
                yield self._allowed
        finally:
            self._held.release()


single_threaded_blas = _Blas().single_threaded


@cache
def _executor(threads: int, process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="esteq-block")


def add(left: Any, right: Any) -> Any:
    """Add two blocks' results. Tuples add item by item, lists join, and None stays None."""
    if isinstance(left, tuple):
        return tuple(map(add, left, right))
    return None if left is None else left + right


@np.errstate(all="ignore")
def _quietly(task: Callable[[T], Any], item: T) -> Any:
    return task(item)


def _in_pool(task: Callable[[T], Any], item: T) -> Any:
    for library in _controller().lib_controllers:
        if library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp":
            library.set_num_threads(1)  # there, each thread has a limit of its own
    return _quietly(task, item)


def _shared_out(task: Callable[[T], Any], items: Sequence[T], threads: int) -> Any:
    """The caller takes its turn with the pool, which keeps only a few results ahead of the sum."""
    executor = _executor(threads - 1, os.getpid())
    others = (place for place in range(len(items)) if place % threads)
    pending: dict[int, Future[Any]] = {}

    def result(place: int) -> Any:
        for ahead in islice(others, 4 * threads - len(pending)):
            pending[ahead] = executor.submit(_in_pool, task, items[ahead])
        if place % threads == 0:
            return task(items[place])
        found = pending[place].result()
        del pending[place]
        return found

    try:
        return reduce(add, map(result, range(len(items))))
    finally:
        wait([future for future in pending.values() if not future.cancel()])


def map_sum(task: Callable[[T], Any], items: Sequence[T]) -> Any:
    """The sum of `task(item)` in the order of `items`, however many threads share the work."""
    if len(items) == 1:
        return _quietly(task, items[0])
    with single_threaded_blas() as threads, np.errstate(all="ignore"):
        if threads == 1 or threading.current_thread().name.startswith("esteq-block"):
            return reduce(add, map(task, items))
        return _shared_out(task, items, threads)
