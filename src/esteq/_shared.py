"""A setting of the whole process, held for as long as any thread needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Generic, TypeVar

T = TypeVar("T")


class Shared(Generic[T]):
    """The first user enters the context that `setting` gives, and the last one leaves it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[T]]) -> None:
        self._setting, self._held = setting, ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> T:
        with self._lock:
            if not self._users:
                self._value = self._held.enter_context(self._setting())
            self._users += 1
            return self._value

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()
