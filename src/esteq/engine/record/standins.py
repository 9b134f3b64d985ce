"""A copy of ψ that sees stand-ins for the few functions that bypass NumPy's dispatch.

`np.asarray`, `np.array([...])`, `np.zeros`, `np.c_` and `scipy.stats.norm` never consult their arguments,
so a recorded value would be lost in them. The copy's globals and closure answer with stand-ins, and with
copies of the plain Python functions that it calls. Nothing global is patched.
"""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from esteq.engine.record import algebra, arithmetic, shapes  # noqa: F401  (they fill the tracer's tables)
from esteq.engine.record.tracer import Traced, as_node, holds_traced, traced, wrap
from esteq.inputs.arrays import is_sparse, library

_LIBRARIES = frozenset(
    [*sys.stdlib_module_names, "numpy", "scipy", "autograd", "pandas", "polars", "pyarrow"]
)
_ATOMS = (int, float, str, bool, type(None), np.ufunc, Traced)


def _is_users(module: str | None) -> bool:
    module = module or "__main__"
    return module.partition(".")[0] not in _LIBRARIES and not module.startswith("esteq.engine")


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Traced) and value.live:
        value.tape.doubtful = True
    return isinstance(value, kinds)


def _converter(real: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    def convert(x: Any, dtype: Any = None, *, ndmin: int = 0, **options: Any) -> Any:
        if not holds_traced(x) and not hasattr(x, "columns"):
            return real(x, dtype, **options, **({"ndmin": ndmin} if ndmin else {}))
        node = as_node(x) if dtype is None else shapes.cast(x, dtype)
        same = type(x) is Traced and not copies and x.node is node
        result = x if same else Traced(node)
        return result.reshape((1,) * (ndmin - node.ndim) + node.shape) if ndmin > node.ndim else result

    return convert


def _filler(real: Callable[..., Any], fill: float) -> Callable[..., Any]:
    def create(shape: Any, dtype: Any = float, order: Any = None) -> Any:
        if np.dtype(dtype) not in (float, int, bool):
            return real(shape, dtype)
        return Traced(shapes.full(shape, fill, dtype))

    return create


def _recorded_result(real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: wrap(as_node(real(*args, **options)))


class _Joiner:
    def __init__(self, real: Any, join: Callable[..., Any]) -> None:
        self._real, self._join = real, join

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        return self._join(parts) if holds_traced(parts) else self._real[key]


def _row_wise(parts: Any) -> Any:
    return np.concatenate([np.atleast_1d(wrap(as_node(part))) for part in parts])


def _nesting(real: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's dispatch does not look inside a list, as in np.sum([a, b], axis=0)."""

    def lifted(x: Any) -> Any:
        return Traced(as_node(x)) if isinstance(x, list | tuple) and holds_traced(x) else x

    def lifted_items(x: Any) -> Any:
        return list(map(lifted, x)) if isinstance(x, list | tuple) else x

    lift = lifted_items if real.__name__.endswith(("stack", "concatenate")) else lifted
    return lambda *args, **options: real(*map(lift, args), **options)


_NUMPY = {
    "array": _converter(np.array, copies=True),
    **{
        name: _converter(getattr(np, name), copies=False)
        for name in ("asarray", "asanyarray", "ascontiguousarray")
    },
    **{
        name: _filler(getattr(np, name), fill)
        for name, fill in (("zeros", 0.0), ("empty", 0.0), ("ones", 1.0))
    },
    **{name: _recorded_result(getattr(np, name)) for name in ("eye", "identity")},
    **{
        name: _nesting(getattr(np, name))
        for name in (
            *("sum", "mean", "prod", "max", "min", "dot", "diag", "transpose", "cumsum", "tile", "outer"),
            *("vstack", "hstack", "stack", "column_stack", "concatenate", "atleast_1d", "atleast_2d"),
        )
    },
    "full": lambda *args, **options: Traced(shapes.full(*args, **options)),
    "c_": _Joiner(np.c_, np.column_stack),
    "r_": _Joiner(np.r_, _row_wise),
}
_BY_IDENTITY = {id(getattr(np, name)): stand_in for name, stand_in in _NUMPY.items()}


def _from_scipy(value: Any, module: str) -> Any:
    from esteq.engine.record.distributions import FUNCTIONS, Distribution

    if module.startswith("scipy.stats") and not isinstance(value, FunctionType | type):
        if isinstance(value, MethodType):
            return getattr(_from_scipy(value.__self__, module), value.__name__)
        if hasattr(value, "dist") and hasattr(value, "kwds"):
            return Distribution(value.dist, *value.args, **value.kwds)
        return Distribution(value) if hasattr(value, "rvs") else value
    recorded = FUNCTIONS.get(".".join([*module.split(".")[:2], getattr(value, "__name__", "")]))
    if recorded is None:
        return value
    return lambda *args, **options: (recorded if holds_traced([args, *options.values()]) else value)(
        *args, **options
    )


class _Namespace(dict[str, Any]):
    """Globals that are looked up in the real ones, and substituted, on first use."""

    def __init__(
        self, real: dict[str, Any], substitute: Callable[[Any], Any], builtins: dict[str, Any]
    ) -> None:
        super().__init__({key: real[key] for key in ("__name__", "__package__", "__spec__") if key in real})
        self["__builtins__"] = builtins
        self._real, self._substitute = real, substitute

    def __missing__(self, name: str) -> Any:
        self[name] = self._substitute(self._real[name])
        return self[name]


class _Proxy:
    """A module, class or object whose attributes are substituted as they are read."""

    def __init__(self, real: Any, substitute: Callable[[Any], Any]) -> None:
        self.__dict__.update(_real=real, _substitute=substitute)

    def __getattr__(self, name: str) -> Any:
        return self._substitute(getattr(self._real, name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        real = self._real
        return (real if isinstance(real, type) else self._substitute(real.__call__))(*args, **options)


class StandIns:
    """Makes the copies for one recording.

    With `deep`, the arrays, frames and objects that ψ closes over are replaced too. That lets more through
    (`X.dot(beta)`, writing to a shared array, `self.helper()`) and changes more, so it is the second try.
    """

    def __init__(self, deep: bool = False) -> None:
        self.deep = deep
        self._made: dict[int, tuple[Any, Any]] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._builtins = {
            **vars(builtins),
            "__import__": lambda *args, **options: self(builtins.__import__(*args, **options)),
            "isinstance": _isinstance,
        }

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if id(value) in _BY_IDENTITY:
            return _BY_IDENTITY[id(value)]
        if id(value) not in self._made:
            self._made[id(value)] = value, value  # what refers to itself gets the original
            self._made[id(value)] = value, self._make(value)
        return self._made[id(value)][1]

    def _make(self, value: Any) -> Any:
        if (
            isinstance(value, np.ndarray)
            or is_sparse(value)
            or (library(value) == "pandas" and hasattr(value, "iloc"))
        ):
            return traced(value, 0) if self.deep else value
        if isinstance(value, ModuleType):
            name = value.__name__.removeprefix("autograd.")
            wanted = name.partition(".")[0] in ("numpy", "scipy", "autograd") or _is_users(name)
            return _Proxy(self._real_twin(name, value), self) if wanted else value
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *map(self, value.args), **self._items(value.keywords))
        if type(value) in (dict, list, tuple):
            return self._container(value)
        owner = value.__self__ if isinstance(value, MethodType) else value
        module = getattr(owner, "__module__", None) or ""
        if isinstance(value, FunctionType):
            module = value.__globals__.get("__name__") or "__main__"
        if module.startswith("scipy."):
            return _from_scipy(value, module)
        if module.startswith("autograd."):
            real = getattr(value, "fun", None) or getattr(np, getattr(value, "__name__", ""), value)
            return self(real)
        if not _is_users(module or type(value).__module__):
            return value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if self.deep:
            return _Proxy(value, self)
        call = getattr(type(value), "__call__", None)  # noqa: B004
        return MethodType(self(call), value) if isinstance(call, FunctionType) and not vars(value) else value

    @staticmethod
    def _real_twin(name: str, module: ModuleType) -> Any:
        """NumPy's or SciPy's own module or distribution, for one of autograd's wrappers of it."""
        if name.startswith("scipy.stats.") and module.__name__ != name:
            return getattr(sys.modules["scipy.stats"], name.rpartition(".")[2])
        return sys.modules.get(name, module)

    def _items(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self(item) for key, item in mapping.items()}

    def _container(self, value: Any) -> Any:
        """A copy only if something inside changes, so that ψ can still append to its own lists."""
        if len(value) > 200:
            return value
        items = self._items(value if isinstance(value, dict) else dict(enumerate(value)))
        if all(item is value[key] for key, item in items.items()):
            return value
        return items if isinstance(value, dict) else type(value)(items.values())

    def _function(self, function: FunctionType) -> FunctionType:
        real = function.__globals__
        if isinstance(real, _Namespace):
            return function
        if id(real) not in self._namespaces:
            self._namespaces[id(real)] = _Namespace(real, self, self._builtins)
        cells = function.__closure__ and tuple(map(self._cell, function.__closure__))
        defaults = function.__defaults__ and tuple(map(self, function.__defaults__))
        copy = FunctionType(function.__code__, self._namespaces[id(real)], function.__name__, defaults, cells)
        copy.__kwdefaults__ = function.__kwdefaults__ and self._items(function.__kwdefaults__)
        copy.__dict__.update(function.__dict__)
        return copy

    def _cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # not assigned yet
            return cell
        substitute = self(contents)
        return cell if substitute is contents else CellType(substitute)


class Changed(StandIns):
    """Makes a plain copy of ψ in which `change` has been applied to each closed-over column of `n` rows."""

    def __init__(self, n: int, change: Callable[[Any], Any]) -> None:
        super().__init__(deep=True)
        self._n, self._change, self._builtins = n, change, vars(builtins)

    def __call__(self, value: Any) -> Any:
        return value if id(value) in _BY_IDENTITY else super().__call__(value)

    def _make(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) or hasattr(type(value), "iloc"):
            if value.shape[:1] != (self._n,):
                return value
            if isinstance(value, np.ndarray):
                return self._change(value)
            return value.apply(self._change_series) if value.ndim == 2 else self._change_series(value)
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        foreign = is_sparse(value) or str(name).partition(".")[0] in ("numpy", "scipy", "autograd")
        return value if foreign else super()._make(value)

    def _change_series(self, series: Any) -> Any:
        numeric = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
        return (
            type(series)(self._change(series.to_numpy()), series.index, name=series.name)
            if numeric
            else series
        )
