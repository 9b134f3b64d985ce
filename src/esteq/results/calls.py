"""The public call that made a fit. A pickle holds that in place of the engine's objects."""

from __future__ import annotations

import copy
import importlib
import io
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from esteq.compiler.plain.usage import only_used
from esteq.compiler.transforms.gradient import Gradient
from esteq.compiler.transforms.rowwise import Batched
from esteq.cov.base import Covariance
from esteq.data.arrays import Table, library
from esteq.data.effects import Effects
from esteq.results import bytecode
from esteq.results.migrations import format_1_keywords, loads


class Call(NamedTuple):
    """`esteq.name(*arguments, **keywords)`, and then the `cov` and `cluster` of each `with_cov`."""

    name: str
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    changes: tuple[tuple[Any, Any], ...] = ()

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Call:
        """The call as it is now, whatever the user does next. Like the fit, it copies no array of data."""
        options = {key: _private(value) for key, value in keywords.items()}
        return cls(name, [snapshot_of(value) for value in arguments], options)

    def with_cov(self, cov: Any, cluster: Any) -> Call:
        """A covariance without `cluster` may take the clusters before it, so those must be kept."""
        before = self.changes if cluster is None else ()
        return self._replace(changes=(*before, (cov, _private(cluster))))

    def without_unused(self, params: Any) -> Call:
        """The call without the columns of a frame that its function of the data and `params` does not read."""
        if not self.arguments or not callable(self.arguments[0]):
            return self
        function, *data = self.arguments
        outcome = data[:1] if self.name == "nls" else []  # a curve is a function of the regressors alone
        try:
            used = only_used(function, data[len(outcome) :], params)
        except Exception:  # the function no longer runs, which reviving will report
            return self
        return self._replace(arguments=[function, *outcome, *used])

    def dumps(self) -> bytes:
        arguments = [value.native if isinstance(value, Table) else value for value in self.arguments]
        return dumps(tuple(self._replace(arguments=arguments)))

    @classmethod
    def loads(cls, stored: bytes, version: int) -> Call:
        """A call that was stored in this version of the format."""
        call = cls(*loads(stored))
        return call if version > 1 else call._replace(keywords=format_1_keywords(call.name, call.keywords))


def dumps(value: Any) -> bytes:
    """A pickle that may hold functions, whose code is stamped with the version of Python."""
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


def _private(value: Any) -> Any:
    """A `snapshot_of` of an option. A column of weights or labels is copied, as the fit copies it."""
    shared = type(value) is np.ndarray or (
        library(value) == "pandas" and sys.modules["pandas"].__version__.startswith("2.")
    )
    return value.copy() if shared and getattr(value, "ndim", 2) < 2 else snapshot_of(value)


def snapshot_of(value: Any) -> Any:
    """A copy of the container alone. pandas 3 and polars share each column until it is written to."""
    if type(value) is np.ndarray:
        return value
    if type(value) is dict:
        return {key: snapshot_of(item) for key, item in value.items()}
    if library(value) == "pandas" and hasattr(value, "index"):
        return value.copy(deep=False)
    return copy.copy(value) if type(value) is list or library(value) == "polars" else value


def public(name: str) -> Any:
    """`esteq.name`. Users' pickles call this and `made` by name, so they must never move."""
    return reduce(getattr, name.split("."), importlib.import_module("esteq"))


def made(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return public(name)(*arguments, **keywords)


class _Pickler(cloudpickle.Pickler):
    """Names whatever esteq gave the user as the user does, not by the module that it is in today."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Covariance) and type(obj).__name__ in public("cov.__all__"):
            return made, (f"cov.{type(obj).__name__}", *obj._arguments())
        if type(obj) is Effects:
            return made, ("Effects", obj.columns, {"start": obj.start})
        if isinstance(obj, CodeType):
            return bytecode.reduced(obj)
        if type(obj) is Gradient and obj.sign == 1:
            return made, ("score", [vars(obj)["__wrapped__"]], {})
        if type(obj) is Batched:
            return made, ("rowwise", [vars(obj)["__wrapped__"]], obj.aligned)
        if isinstance(obj, FunctionType) and (name := _public_name(obj)):
            return public, (name,)
        return super().reducer_override(obj)


def _public_name(function: Callable[..., Any]) -> str | None:
    package, *inner = str(function.__module__).split(".")
    prefix = "equations." if inner[:1] == ["equations"] else ""
    if package == "esteq" and function.__name__ in public(f"{prefix}__all__"):
        return name if public(name := prefix + function.__name__) is function else None
    return None
