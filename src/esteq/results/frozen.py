"""What results share: they cannot be changed, and they pickle as plain data."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from esteq.errors import InputError
from esteq.results.migrations import upgraded

FORMAT = 3  # raise it with a release in which a `_plain` or the meaning of a stored call has changed

_KINDS: dict[str, type[Stored]] = {}


class Stored:
    """Pickles as built-in values and arrays, which no later change to esteq's classes can put out of reach.

    A subclass is given a `kind`, which is its name in pickles for good.
    """

    _stored_as: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls._stored_as, _KINDS[kind] = kind, cls

    def _plain(self) -> dict[str, Any]:
        """By default, the arguments of the constructor."""
        return dict(self.__dict__)

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        return cls(**plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (FORMAT, self._stored_as, self._plain())


def load(version: int, kind: str, plain: dict[str, Any]) -> Any:
    """Users' pickles call this by name, so it must never move."""
    if version > FORMAT:
        raise InputError(
            f"This result was pickled by a later version of esteq, in format {version}. Upgrade to load it."
        )
    for value in plain.values():
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    if "call" in plain:  # it stays as it was stored until it is revived, even if the fit is pickled again
        plain.setdefault("call format", version)
    return _KINDS[kind]._from_plain(plain if version == FORMAT else upgraded(plain))


class Frozen(Stored):
    """Each public attribute is set once. Cached properties are left out of copies."""

    _computed: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        cls._computed = frozenset(n for n in dir(cls) if isinstance(getattr(cls, n, None), cached_property))

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and (name in self.__dict__ or name in self._computed):
            raise AttributeError(f"A result is immutable, so {name!r} cannot be set.")
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"A result is immutable, so {name!r} cannot be deleted.")

    @classmethod
    def _of(cls, **state: Any) -> Self:
        result = object.__new__(cls)
        result.__dict__.update(state)
        return result

    def _stored(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._computed}

    def _replace(self, **changes: Any) -> Self:
        return self._of(**self._stored() | changes)

    def __copy__(self) -> Self:
        return self
