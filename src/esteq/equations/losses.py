"""Robust losses, by their first two derivatives in a standardised residual. Each is u²/2 near zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from esteq.errors import unknown


class Loss(NamedTuple):
    """The derivatives are written for a tuning constant of one, at v = u / k."""

    k: float  # the tuning constant that is 95% efficient for normal errors
    score: Callable[[Any], Any]
    slope: Callable[[Any], Any]


def _bisquare(v: Any) -> Any:
    inside = np.clip(v, -1, 1)
    return inside * (1 - inside**2) ** 2


def _hampel(v: Any) -> Any:
    """Hampel's three parts, with corners at a quarter of k, at half of it, and at k."""
    return np.clip(v, -0.25, 0.25) + (np.clip(v, -0.5, 0.5) - np.clip(v, -1, 1)) / 2


LOSSES = {
    "huber": Loss(1.345, lambda v: np.clip(v, -1, 1), lambda v: 1.0 * (abs(v) < 1)),
    "bisquare": Loss(4.685, _bisquare, lambda v: (abs(v) < 1) * (1 - v**2) * (1 - 5 * v**2)),
    "andrews": Loss(
        1.339, lambda v: np.sin(np.clip(v, -np.pi, np.pi)), lambda v: (abs(v) < np.pi) * np.cos(v)
    ),
    "cauchy": Loss(2.385, lambda v: v / (1 + v**2), lambda v: (1 - v**2) / (1 + v**2) ** 2),
    "fair": Loss(1.400, lambda v: v / (1 + abs(v)), lambda v: 1 / (1 + abs(v)) ** 2),
    "hampel": Loss(5.530, _hampel, lambda v: (abs(v) < 0.25) - (abs(abs(v) - 0.75) < 0.25) / 2),
    "ullah": Loss(3.230, lambda v: v / (1 + v**4) ** 2, lambda v: (1 - 7 * v**4) / (1 + v**4) ** 3),
    "welsch": Loss(2.110, lambda v: v * np.exp(-(v**2) / 2), lambda v: (1 - v**2) * np.exp(-(v**2) / 2)),
}


def bounded(u: Any, loss: str = "huber", k: float | None = None) -> Any:
    """The derivative of a robust loss at standardised residuals."""
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    k = LOSSES[loss].k if k is None else k
    return k * LOSSES[loss].score(u / k)
