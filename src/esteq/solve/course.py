"""The limits of a search, and the way it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from esteq._types import Array

Why = Literal["not finite", "singular", "inexact", "indefinite", "no progress", "out of steps"]


class Stalled(Exception):
    """One method could go no further. Another may yet succeed."""

    def __init__(self, why: Why, at: Array) -> None:
        self.why, self.at = why, at
        self.path: list[Array] = []


@contextmanager
def stalling(at: Array) -> Iterator[None]:
    """A matrix that cannot be factored stalls the method that met it."""
    try:
        yield
    except np.linalg.LinAlgError:
        raise Stalled("singular", at) from None


@dataclass(eq=False)
class Course:
    """`max_iter` limits the steps of each method that is tried; None leaves it to the method."""

    names: tuple[str, ...]
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None
    history: list[Array] = field(default_factory=list)
    advance: Callable[[int], None] = lambda steps: None

    def inside(self, beta: Array) -> Array:
        return beta if self.bounds is None else np.clip(beta, *self.bounds)

    def visit(self, beta: Array) -> None:
        self.history.append(beta)
        self.advance(1)
