"""What every result shares: it cannot be changed, and it pickles."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np

from esteq.errors import InputError

FORMAT = 1  # of pickles; raise it whenever what a result stores changes its meaning


class Frozen:
    """Each public attribute is set once. Cached properties are left out of copies and pickles."""

    _computed: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        cls._computed = frozenset(n for n in dir(cls) if isinstance(getattr(cls, n, None), cached_property))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (name in self.__dict__ or name in self._computed):
            raise AttributeError(f"A result is immutable, so {name!r} cannot be set.")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"A result is immutable, so {name!r} cannot be deleted.")

    def _stored(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._computed}

    def _replace(self, **changes: Any) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self._stored(), **changes)
        return twin

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> tuple[int, bytes]:
        # An inner pickle, so that the format is checked before anything that depends on it is loaded.
        return FORMAT, cloudpickle.dumps(self._stored())

    def __setstate__(self, state: tuple[int, bytes]) -> None:
        version, payload = state
        if version != FORMAT:
            raise InputError(
                f"This result was pickled in format {version}, and this version of esteq reads format "
                f"{FORMAT}. Load it with the version that wrote it, or fit again."
            )
        self.__dict__.update(cloudpickle.loads(payload))
        for value in self.__dict__.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
