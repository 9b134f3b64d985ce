"""A copy of a function in which what it closes over, imports and calls can be replaced.

The copy's globals and closure answer with replacements, and with copies of the plain Python functions
that it calls. Nothing global is patched.
"""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_LIBRARIES = frozenset(
    [*sys.stdlib_module_names, "numpy", "scipy", "autograd", "pandas", "polars", "pyarrow"]
)
_ENGINE = "esteq.compiler", "esteq.system", "esteq.dask"
_ATOMS = frozenset([int, float, str, bool, type(None), np.ufunc, np.float64])
_LONGEST = 200  # items in a container that is looked into


def module_of(value: Any) -> str:
    """The name of the module that defines a function, the owner of a method, or any other value."""
    if type(value) is FunctionType:
        return value.__globals__.get("__name__") or "__main__"
    if isinstance(value, ModuleType):
        return value.__name__
    owner = value.__self__ if isinstance(value, MethodType) else value
    module = getattr(owner, "__module__", None)
    return module if isinstance(module, str) else type(owner).__module__


def _is_copied(value: Any) -> bool:
    """Whether a function or an object may be part of ψ, as the user's own and delicatessen's are."""
    module = module_of(value)
    is_tool = module.partition(".")[0] in _LIBRARIES or module.startswith(_ENGINE)
    return not is_tool or type(value) is SimpleNamespace


class _Namespace(dict[str, Any]):
    """Globals that are looked up in the real ones, and replaced, on first use."""

    __slots__ = ("real", "replace")
    real: dict[str, Any]
    replace: Callable[[Any], Any]

    def __missing__(self, name: str) -> Any:
        value = self[name] = self.replace(self.real[name])
        return value


class Proxy:
    """A module, class or object whose attributes are replaced as they are read."""

    def __init__(self, real: Any, replace: Callable[[Any], Any]) -> None:
        self._real, self._replace = real, replace

    def __getattr__(self, name: str) -> Any:
        if isinstance(computed := getattr(type(self._real), name, None), property):
            return self._replace(computed.fget)(self)
        return self._replace(getattr(self._real, name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        function = self._real if isinstance(self._real, type) else self.__getattr__("__call__")
        return function(*args, **options)

    def __getitem__(self, key: Any) -> Any:
        return self._replace(self.__getattr__("__getitem__")(key))

    def __len__(self) -> int:
        return len(self._real)

    def __bool__(self) -> bool:
        return bool(self._real)


class Copier:
    """Gives the copy of any value, once. A subclass says what to replace by extending `copy`."""

    def __init__(self, **other_builtins: Any) -> None:
        self._builtins = vars(builtins) | other_builtins
        self._copies: dict[int, tuple[Any, Any]] = {}  # each holds its original, to keep that id in use
        self._namespaces: dict[int, _Namespace] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        key = id(value)
        if key not in self._copies:
            self._copies[key] = value, value  # what refers to itself gets the original
            self._copies[key] = value, self.copy(value)
        return self._copies[key][1]

    def forget(self) -> None:
        """Drop the copies, which refer back to this and would keep the user's data until a collection."""
        for namespace in self._namespaces.values():
            for name in [name for name in namespace if not name.startswith("__")]:
                del namespace[name]
        self._copies, self._namespaces = {}, {}

    def copy(self, value: Any) -> Any:
        if type(value) is FunctionType:
            return self._function(value) if _is_copied(value) else value
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *map(self, value.args), **self._items(value.keywords))
        if isinstance(value, (list, tuple)) or type(value) is dict:
            return self._container(value)
        if not _is_copied(value):
            return value
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        return Proxy(value, self) if isinstance(value, ModuleType) else self.copy_object(value)

    def copy_object(self, value: Any) -> Any:
        """The copy of one of the user's own objects or classes."""
        return Proxy(value, self)

    def _items(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self(item) for key, item in mapping.items()}

    def _container(self, value: Any) -> Any:
        """A copy only if something inside changes, so that ψ can still append to its own lists."""
        if len(value) > _LONGEST:
            return value
        items = self._items(value if isinstance(value, dict) else dict(enumerate(value)))
        if all(item is value[key] for key, item in items.items()):
            return value
        return items if isinstance(value, dict) else getattr(value, "_make", type(value))(items.values())

    def _function(self, function: FunctionType) -> FunctionType:
        real = function.__globals__
        if isinstance(real, _Namespace):
            return function
        if (namespace := self._namespaces.get(id(real))) is None:
            known: Any = {key: real[key] for key in ("__name__", "__package__", "__spec__") if key in real}
            namespace = self._namespaces[id(real)] = _Namespace(known, __builtins__=self._builtins)
            namespace.real, namespace.replace = real, self
        cells = function.__closure__ and tuple(map(self._cell, function.__closure__))
        defaults = function.__defaults__ and tuple(map(self, function.__defaults__))
        copy = FunctionType(function.__code__, namespace, function.__name__, defaults, cells)
        copy.__kwdefaults__ = function.__kwdefaults__ and self._items(function.__kwdefaults__)
        copy.__dict__.update(function.__dict__)
        return copy

    def _cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # not assigned yet
            return cell
        copy = self(contents)
        return cell if copy is contents else CellType(copy)
