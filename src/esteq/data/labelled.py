"""Arrays whose last axis also answers to names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import Any, TypeVar

import numpy as np

from esteq._types import Array
from esteq.errors import InputError, listing, unknown

T = TypeVar("T", bound=type)


class OtherOrder(InputError):
    """Parameters meet columns that have their names in another order. NumPy would pair them by position."""


def require_same_order(labels: Sequence[str], columns: Sequence[Any]) -> None:
    """Refuse parameters that are labelled by the columns they multiply, but in another order."""
    if tuple(columns) != tuple(labels) and set(columns) == set(labels):
        raise OtherOrder(
            f"The parameters are labelled {listing(labels)}, but the columns that they multiply come as "
            f"{listing(columns)}. Put them in the same order."
        )


def is_label(key: Any) -> bool:
    """Whether an index is a name, or a list of names."""
    return isinstance(key, str) or (isinstance(key, list) and bool(key) and isinstance(key[0], str))


def position(labels: Sequence[str], key: Any) -> Any:
    """The place of a name, or the places of a list of names."""
    if isinstance(key, list):
        return [position(labels, name) for name in key]
    if (key := respaced(key, labels)) not in labels:
        raise unknown("name", key, labels)
    return labels.index(key)


def respaced(key: Any, names: Sequence[str]) -> Any:
    """The name that a formula gives a term such as `I(x**2)`, into which it puts spaces; or else the key itself."""
    if key in names or not (isinstance(key, str) and "(" in key):
        return key
    return next((name for name in names if name.replace(" ", "") == key.replace(" ", "")), key)


def columns_first(*names: str) -> Callable[[T], T]:
    """Let a column hide these inherited attributes, which a frame of the user's does not have."""

    def decorate(cls: Any) -> Any:
        def get(name: str, self: Any) -> Any:
            return self[name] if name in self.columns else getattr(super(cls, self), name)

        for name in names:
            setattr(cls, name, property(partial(get, name)))
        return cls

    return decorate


@columns_first("base", "choose", "data", "device", "fill", "item", "partition", "repeat", "sort", "trace")
class Labelled(np.ndarray):
    """An array that answers `array["name"]`. Whatever is computed from it is a plain array."""

    columns: tuple[str, ...] = ()
    lookup: Callable[[Any], Any] | None = None
    _table: Any = None  # the frame that it was made from, until it is written to

    def __getitem__(self, key: Any) -> Any:
        if not is_label(key):
            return self.view(np.ndarray)[key]
        if self.lookup is not None:
            return self.lookup(key)
        return self.view(np.ndarray)[..., position(self.columns, key)][()]

    def __contains__(self, key: Any) -> bool:
        return key in (self.columns if isinstance(key, str) and self.columns else self.view(np.ndarray))

    def __getattr__(self, name: str) -> Any:
        if name in self.columns:
            return self[name]
        raise AttributeError(f"This array has no attribute or column {name!r}; psi gets NumPy arrays.")

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(np.ndarray)[()] if return_scalar else array.view(np.ndarray)


@singledispatch
def with_labels(values: Any, labels: Sequence[str]) -> Any:
    """`values`, answering to `labels` along its last axis."""
    labelled = values.view(Labelled)
    labelled.columns = tuple(labels)
    return labelled
