"""Stand-ins for the few functions that bypass NumPy's dispatch.

`np.asarray`, `np.array([...])`, `np.zeros`, `np.c_` and `scipy.stats.norm` never consult their arguments,
so a recorded value would be lost in them. A copy of ψ that sees stand-ins is recorded instead.
"""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from esteq.compiler.graph.nodes import current, refuse
from esteq.compiler.graph.traced import FUNCTIONS, Traced, as_node, holds_traced, wrap
from esteq.compiler.lower.continuity import switches
from esteq.compiler.plain.copying import Copier, Proxy, module_of
from esteq.compiler.trace import algebra, assignment, choices, frame_methods, shapes  # noqa: F401
from esteq.compiler.trace.frames import traced
from esteq.data.arrays import is_sparse

_WRAPPED = ("numpy", "scipy", "autograd")  # the libraries whose functions may have stand-ins


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Traced) and value.live:
        value.tape.doubtful = True
    return isinstance(value, kinds)


def _sum(values: Any, /, start: Any = 0) -> Any:
    """Python's own, which would add the rows one at a time."""
    is_array = isinstance(values, Traced) and (values.ndim == 1 or not values.from_frame)
    return start + np.add.reduce(values) if is_array else sum(values, start)


def _converter(real: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    def convert(x: Any, dtype: Any = None, *, ndmin: int = 0, **options: Any) -> Any:
        if not holds_traced(x) and not hasattr(x, "columns"):
            return real(x, dtype, **options, **({"ndmin": ndmin} if ndmin else {}))
        node = as_node(x) if dtype is None else shapes.cast(x, dtype)
        same = isinstance(x, Traced) and x.node is node and not options.get("copy", copies)
        result = Traced(node)
        if same:
            result = x if type(x) is Traced and not x.from_frame else x.viewed(result)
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
        return Traced(as_node(x)) if isinstance(x, (list, tuple)) and holds_traced(x) else x

    def lifted_items(x: Any) -> Any:
        return list(map(lifted, x)) if isinstance(x, (list, tuple)) else x

    lift = lifted_items if real.__name__.endswith(("stack", "concatenate")) else lifted
    return lambda *args, **options: real(*map(lift, args), **options)


_NUMPY = {
    "array": _converter(np.array, copies=True),
    "asarray": _converter(np.asarray, copies=False),
    "asanyarray": _converter(np.asanyarray, copies=False),
    "ascontiguousarray": _converter(np.ascontiguousarray, copies=False),
    "zeros": _filler(np.zeros, 0.0),
    "empty": _filler(np.empty, 0.0),
    "ones": _filler(np.ones, 1.0),
    "eye": _recorded_result(np.eye),
    "identity": _recorded_result(np.identity),
    "full": lambda *args, **options: Traced(shapes.full(*args, **options)),
    "c_": _Joiner(np.c_, np.column_stack),
    "r_": _Joiner(np.r_, _row_wise),
}
_TAKE_LISTS = (np.block, np.select, np.choose, np.piecewise, np.polyval, np.linalg.multi_dot)
_BY_IDENTITY = {  # FUNCTIONS was filled by importing the modules of `trace` above
    **{id(f): _nesting(f) for f in FUNCTIONS if type(f) is type(np.sum) and f not in _TAKE_LISTS},
    **{id(getattr(np, name)): stand_in for name, stand_in in _NUMPY.items()},
}


def _either(recorded: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **options: Any) -> Any:
        return (recorded if holds_traced([args, *options.values()]) else real)(*args, **options)

    return choose


def _from_scipy(value: Any, module: str) -> Any:
    from esteq.compiler.trace.special import BY_NAME

    if module.startswith("scipy.stats") and not isinstance(value, (FunctionType, type)):
        from esteq.compiler.trace.distributions import Distribution

        if isinstance(value, MethodType):
            return getattr(_from_scipy(value.__self__, module), value.__name__)
        if hasattr(value, "dist") and hasattr(value, "kwds"):
            return Distribution(value.dist, *value.args, **value.kwds)
        return Distribution(value) if hasattr(value, "rvs") else value
    home = getattr(value, "__module__", None) or module  # a decorator's globals are in another subpackage
    recorded = BY_NAME.get(".".join([*home.split(".")[:2], getattr(value, "__name__", "")]))
    return value if recorded is None else _either(recorded, value)


def _unwrapped(module: ModuleType) -> Any:
    """NumPy's or SciPy's own module or distribution, for one of autograd's wrappers of it."""
    name = module.__name__.removeprefix("autograd.")
    if name.startswith("scipy.stats.") and module.__name__ != name:
        return getattr(sys.modules["scipy.stats"], name.rpartition(".")[2])
    return sys.modules.get(name, module)


def _without_steps(body: Callable[..., Any]) -> Callable[..., Any]:
    """The body of a user's primitive. If it searches or branches, only the user's rule knows its derivative."""

    def record(*args: Any, **options: Any) -> Any:
        tape: Any = current.get()
        nodes, guards = len(tape.nodes), len(tape.guards)
        result = body(*args, **options)
        if len(tape.guards) > guards or any(switches([*tape.nodes.values()][nodes:])):
            raise refuse("it calls a primitive of autograd's, whose derivative is given by its own rule")
        return result

    return record


class StandIns(Copier):
    """Makes the copies for one recording.

    With `deep`, the arrays, frames and objects that ψ closes over are replaced too. That lets more through
    (`X.dot(beta)`, writing to a shared array, `self.helper()`) and changes more, so it is the second try.
    """

    def __init__(self, deep: bool = False) -> None:
        replace = weakref.proxy(self)  # the globals of any copy that imports hold this too
        super().__init__(
            __import__=lambda *args, **options: replace(builtins.__import__(*args, **options)),
            isinstance=_isinstance,
            sum=_sum,
        )
        self.deep = deep
        self.could_go_deeper = False

    def copy(self, value: Any) -> Any:
        if isinstance(value, Traced) or id(value) in _BY_IDENTITY:
            return _BY_IDENTITY.get(id(value), value)
        module = module_of(value)
        package = module.partition(".")[0]
        if isinstance(value, ModuleType) and package in _WRAPPED:
            return Proxy(_unwrapped(value), self)
        if not callable(value) and (
            isinstance(value, np.ndarray) or hasattr(type(value), "iloc") or is_sparse(value)
        ):
            self.could_go_deeper = True
            return traced(value, 0) if self.deep else value
        if package == "scipy":
            return _from_scipy(value, module)
        if module == "numpy.polynomial.polynomial" and getattr(value, "__name__", "") == "polyval":
            return _either(lambda x, c: algebra.polyval(c[::-1], x), value)
        if package == "autograd":
            body = getattr(value, "fun", None) or getattr(np, getattr(value, "__name__", ""), value)
            of_a_library = isinstance(body, np.ufunc) or module_of(body).startswith(_WRAPPED)
            return self(body) if of_a_library else _without_steps(self(body))
        return super().copy(value)

    def copy_object(self, value: Any) -> Any:
        if self.deep:
            return super().copy_object(value)
        self.could_go_deeper = True
        call = type(value).__call__
        stateless = isinstance(call, FunctionType) and not getattr(value, "__dict__", True)
        return MethodType(self(call), value) if stateless else value
