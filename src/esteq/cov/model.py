"""Model-based covariances: the inverse information, and what built-in models make of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.variance import Variance
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need


def _information(influence: Influence) -> Array:
    if isinstance(information := influence.information(), str):
        raise CovarianceError(information)
    return information


@dataclass(frozen=True)
class Information(Covariance):
    """A⁻¹, for a ψ that is the score of a likelihood."""

    label: str = "information"
    description: str = "inverse observed information, on your word that psi is a likelihood score"
    needs, model_based = (Need.MODEL, Need.DERIVATIVES), True

    def __repr__(self) -> str:
        return repr(self.label)

    def estimate(self, influence: Influence) -> Variance:
        if influence.data.has_sampling_weights:
            raise CovarianceError(
                "With sampling weights, psi is not the score of a likelihood, and the inverse information "
                "would depend on their scale. Use a sandwich, or pass counts of repeated rows as freq=."
            )
        return Variance(_information(influence), self.label, self.description)


@dataclass(frozen=True)
class ModelBased(Covariance):
    """What a picklable function of `Influence.source` returns: a matrix, or a dispersion to multiply A⁻¹ by."""

    matrix: Callable[[Any], Array | float]
    description: str
    df: float = np.inf
    notes: tuple[str, ...] = ()
    needs, model_based = (Need.MODEL,), True

    def __repr__(self) -> str:
        return "'model'"

    def estimate(self, influence: Influence) -> Variance:
        if self.df <= 0:
            raise CovarianceError(
                "The model is saturated, so no rows are left to estimate its dispersion from."
            )
        found = np.asarray(self.matrix(influence.source))
        matrix = found if found.ndim else found * _information(influence)
        return Variance(matrix, "model", self.description, self.df, self.notes)
