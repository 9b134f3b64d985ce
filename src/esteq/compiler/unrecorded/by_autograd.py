"""Derivatives by autograd's public interface, for code that calls autograd and cannot be recorded.

Reverse mode comes first, since a user's `primitive` usually has no other rule.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.copying import Copier, module_of
from esteq.compiler.plain.lines import is_installed
from esteq.compiler.plain.returns import Arrangement
from esteq.data.params import Layout, leaves


def _is_autograds(value: Any) -> bool:
    """Whether a value is one of autograd's modules, or a function that autograd defined or wrapped."""
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__") or ""
    else:
        name = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return name.partition(".")[0] == "autograd"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _referents(value: Any, names: set[str]) -> Iterator[Any]:
    """What calling `value` may use. `names` gathers those that the code mentions, as globals or attributes."""
    if isinstance(value, FunctionType):
        names.update(mentioned := [*_names(value.__code__)])
        package = module_of(value).partition(".")[0]  # such as autograd_gamma, which is made of primitives
        if "autograd" in package or not (package == "esteq" or is_installed(value.__code__.co_filename)):
            yield from map(value.__globals__.get, mentioned)
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif not isinstance(value, ModuleType) or not is_installed(getattr(value, "__file__", None) or ""):
        for space in (getattr(value, "__dict__", {}), vars(type(value))):
            yield from (space[name] for name in (*names, "__call__", "__wrapped__") if name in space)


def uses_autograd(function: Callable[..., Any]) -> bool:
    """Whether a function, or one that it calls, mentions autograd.

    Other code is not given autograd's values, which plain NumPy may take apart one number at a time.
    """
    waiting, seen, names = [function], {}, set[str]()
    while waiting and "autograd" not in names:
        if _is_autograds(value := waiting.pop()):
            return True
        if id(value) not in seen:
            seen[id(value)] = value
            waiting += _referents(value, names)
    return "autograd" in names


class _WithAutogradsNumpy(Copier):
    def copy(self, value: Any) -> Any:
        import autograd.numpy as anp

        if value is np:
            return anp
        name = getattr(value, "__name__", "") if callable(value) else ""
        return getattr(anp, name, value) if name and vars(np).get(name) is value else super().copy(value)


def followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` that sees autograd.numpy for NumPy, whose np.vstack or np.where autograd cannot follow."""
    return _WithAutogradsNumpy()(function)


def is_boxed(tree: Any) -> bool:
    """Whether autograd is differentiating with respect to these parameters."""
    return any(_is_autograds(value) for _, value in leaves(tree))


def unpacked(layout: Layout, vector: Any) -> Any:
    """The parameters in the user's structure, without the labels that autograd's values cannot carry."""
    return Layout(tuple(replace(part, labels=None) for part in layout.parts)).unpack(vector)


def flattened(tree: Any) -> Any:
    import autograd.numpy as anp

    return anp.concatenate([anp.ravel(_array(value)) for _, value in leaves(tree)])


def _array(value: Any) -> Any:
    import autograd.numpy as anp

    array = anp.array(value) if isinstance(value, list | tuple) else value
    if getattr(array, "dtype", None) == np.dtype(object):
        raise TypeError("NumPy took autograd's value apart, and each number would be differentiated alone.")
    return array


def matrix(blocks: list[Any], arrangement: Arrangement) -> Any:
    """The (n, q) array of ψ, from blocks that may be autograd's values."""
    import autograd.numpy as anp

    n = arrangement.n
    if arrangement.listed_rows:
        return anp.reshape(anp.array(blocks), (n, -1))
    columns = [
        anp.ravel(block) * np.ones((n, 1))
        if axis is None
        else anp.reshape(anp.moveaxis(block, axis, 0), (n, -1))
        for block, axis in zip(map(_array, blocks), arrangement.axes, strict=True)
    ]
    return anp.concatenate(columns, axis=1)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Output seems independent")
        yield


def jacobian(function: Callable[[Any], Any], at: Array) -> tuple[Array, Array]:
    """A short vector's value and its Jacobian, by one reverse pass for each entry."""
    from autograd import make_vjp

    with _quietly():
        try:
            pull_back, value = make_vjp(function)(at)
        except NotImplementedError:
            return pushed(function, at, np.eye(len(at)))
        return value, np.array([pull_back(unit) for unit in np.eye(len(value))])


def pushed(function: Callable[[Any], Any], at: Any, directions: Array) -> tuple[Any, Any]:
    """A value, and its derivatives along the columns of `directions` on a new last axis.

    The reverse pass u ↦ Jᵀu is linear, so its own reverse pass is v ↦ Jv.
    """
    import autograd.numpy as anp
    from autograd import make_jvp, make_vjp

    with _quietly():
        try:
            pull_back, value = make_vjp(function)(at)
        except NotImplementedError:  # a primitive has only a forward rule
            values, slopes = zip(*map(make_jvp(function)(at), directions.T), strict=True)
            return values[0], anp.stack(slopes, axis=-1)
        push_forward, _ = make_vjp(pull_back)(np.zeros(value.shape))
        return value, anp.stack([push_forward(direction) for direction in directions.T], axis=-1)
