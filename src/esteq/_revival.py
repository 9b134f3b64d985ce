"""What is known of a stored fit, while its call is made again.

A pickle holds a fit's numbers and the public call that made it. To revive the fit, that call is repeated with
the stored estimates in place of a search, so that no later change to the solver can lead to another root.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from esteq._types import Array

_STORED: ContextVar[tuple[tuple[str, ...], Array] | None] = ContextVar("stored estimates", default=None)


@contextmanager
def recalling(names: Sequence[str], params: Array) -> Iterator[None]:
    """Inside this context, a fit of parameters with these names verifies `params` and does not search."""
    token = _STORED.set((tuple(names), params))
    try:
        yield
    finally:
        _STORED.reset(token)


def recalled(names: Sequence[str]) -> Array | None:
    """The stored estimates of these parameters, if their fit is being revived."""
    stored = _STORED.get()
    return stored[1].copy() if stored is not None and stored[0] == tuple(names) else None


def is_reviving() -> bool:
    """Whether the call was accepted once already, so that what is ambiguous in it keeps the meaning it had."""
    return _STORED.get() is not None
