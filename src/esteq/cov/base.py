"""What a covariance is: a rule from a root to a `Variance`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.solve.root import Root


@dataclass(frozen=True, eq=False)
class Variance:
    """A covariance of the estimates, and what is needed to use and report it."""

    matrix: Array  # k × k in the root's directions; the user's is root.basis @ matrix @ root.basis.T
    label: str  # short, to head a column: "HC3"
    description: str  # the estimator and its factor, for the display
    df: float = np.inf  # of the reference t distribution


class Covariance(ABC):
    """A way to estimate the covariance of any root."""

    @abstractmethod
    def estimate(self, root: Root) -> Variance: ...

    def units(self, root: Root) -> Array | None:
        """Codes of the groups inside which rows of ψ may depend on one another, if there are any."""
        return None
