"""Pickle a function for another process: with the user's own code, and without the data."""

from __future__ import annotations

import io
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_registry = threading.Lock()  # cloudpickle's list of modules to send by value is global


class StaysHome:
    """Marks what only the client needs. A job that refers to it arrives with None in its place."""


@dataclass(eq=False)
class AtHome(StaysHome):
    """Any value, so marked."""

    value: Any = None


def _is_users(module: Any) -> bool:
    """Whether this is a file of the user's, which the workers may not have."""
    file = getattr(module, "__file__", None)
    if file is None or file.startswith(_INSTALLED) or "-packages" in file:
        return False
    name = module.__name__
    return name.partition(".")[0] != "esteq" and name not in cloudpickle.list_registry_pickle_by_value()


class _Packer(cloudpickle.Pickler):
    by_value = True
    stays: Callable[[Any], bool] | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, StaysHome) or (self.stays and self.stays(value)):
            return type(None), ()
        special = sys.modules.get("scipy.special")
        if isinstance(value, np.ufunc) and getattr(special, name := value.__name__, None) is value:
            return getattr, (special, name)  # or pickle takes it from any module that imported it
        module: Any = sys.modules.get(value.__module__) if isinstance(value, FunctionType) else None
        with _registry:
            if not (self.by_value and _is_users(module)):
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


def packed(value: Any, *, by_value: bool = True, stays: Callable[[Any], bool] | None = None) -> bytes:
    """A pickle in which the user's functions come whole, with their globals as those are now.

    Whatever `stays` is left out, like a `StaysHome`.
    """
    packer = _Packer(buffer := io.BytesIO())
    packer.by_value, packer.stays = by_value, stays
    try:
        packer.dump(value)
    except (TypeError, pickle.PicklingError):  # a global that cannot be; the workers may have its module
        if not by_value:
            raise
        return packed(value, by_value=False, stays=stays)
    return buffer.getvalue()
