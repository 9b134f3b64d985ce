"""Steps up a likelihood, for the models that know a better step than the general solver's first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from esteq._types import Array


class Point(Protocol):
    @property
    def beta(self) -> Array: ...

    @property
    def loglik(self) -> float: ...


class Level(NamedTuple):
    """The plainest `Point`."""

    beta: Array
    loglik: float


P = TypeVar("P", bound=Point)


def ascend(
    at: Callable[[Array], P],
    step_from: Callable[[P], Array],
    start: Array,
    *,
    least: Callable[[P, Array], float] = lambda point, step: 0.0,
) -> Iterator[tuple[P, Array]]:
    """Each point on the way up and the full step from it, until the caller has seen enough.

    A step is halved until the likelihood is finite and gains the `least` that is asked of that step, which
    may be negative to allow for rounding. The way ends where no step will do, or after a hundred.
    """
    point = at(start)
    for _ in range(100):
        yield point, (step := step_from(point))
        for halvings in range(40):
            trial = at(point.beta + (part := step / 2**halvings))
            if np.isfinite(trial.loglik) and trial.loglik >= point.loglik + least(point, part):
                break
        else:
            return
        point = trial
