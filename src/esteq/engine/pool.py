"""Run blocks of rows on threads, and add their results in a fixed order."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


class _Blas:
    """Holds BLAS to one thread while any pass runs. The limit is global, so its users are counted."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.allowed = 1

    @contextmanager
    def single_threaded(self) -> Iterator[int]:
        """Yields the number of threads that BLAS was allowed, which the pool may use instead."""
        with self.lock:
            if not self.users:
                controller = _controller()
                counts = [library.num_threads for library in controller.lib_controllers]
                self.allowed = min(counts, default=os.cpu_count() or 1)
                self.limit = controller.limit(limits=1)
            self.users += 1
        try:
            yield self.allowed
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limit.restore_original_limits()


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _executor(threads: int, process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="esteq-block")


single_threaded_blas = _Blas().single_threaded


def add(left: Any, right: Any) -> Any:
    """Add two blocks' results. Tuples add item by item, lists join, and None stays None."""
    if isinstance(left, tuple):
        return tuple(map(add, left, right))
    return None if left is None else left + right


def map_sum(task: Callable[[T], Any], items: Sequence[T]) -> Any:
    """The sum of `task(item)` in the order of `items`, however many threads share the work."""

    def quietly(item: T) -> Any:
        with np.errstate(all="ignore"):
            return task(item)

    if len(items) == 1:
        return quietly(items[0])
    with single_threaded_blas() as threads, np.errstate(all="ignore"):
        if threads == 1 or threading.current_thread().name.startswith("esteq-block"):
            return reduce(add, map(task, items))
        executor = _executor(threads, os.getpid())
        pending: deque[Future[Any]] = deque()

        def results() -> Iterator[Any]:
            for item in items:
                pending.append(executor.submit(quietly, item))
                if len(pending) > 4 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

        try:
            return reduce(add, results())
        finally:
            wait([future for future in pending if not future.cancel()])
