"""A function on its way to Dask's workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cloudpickle

from esteq._packing import packed
from esteq.data.lazy import is_lazy
from esteq.errors import InputError


class Job:
    """It is unpacked when first called, since a failure while a worker reads a message would hang the fit."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] | bytes = function

    def __call__(self, *arguments: Any) -> Any:
        if isinstance(function := self._function, bytes):
            try:
                function = self._function = cloudpickle.loads(function)
            except (ImportError, AttributeError) as error:
                raise InputError(
                    f"A Dask worker could not load psi ({error}). Install the same packages on the workers, "
                    "or send a module of your own with client.upload_file."
                ) from error
        return function(*arguments)

    def __getstate__(self) -> bytes:
        return self._function if isinstance(self._function, bytes) else packed(self._function, stays=is_lazy)

    def __setstate__(self, state: bytes) -> None:
        self._function = state
