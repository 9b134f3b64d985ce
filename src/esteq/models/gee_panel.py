"""Solve a GEE together with its working correlation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, InputError
from esteq.models.direct import orthonormal, positive, take
from esteq.models.sample import Sample
from esteq.models.working_correlation import Autoregressive, Exchangeable, Independent

if TYPE_CHECKING:
    from esteq.equations.families import Family


def splits(units: Array, clusters: Array) -> Array:
    """Which rows differ in `units` from another row of their cluster."""
    last = np.empty(clusters.max() + 1, units.dtype)
    last[clusters] = units
    return units != last[clusters]


class Solution(NamedTuple):
    beta: Array
    instruments: Array
    alpha: float
    scale: float
    working: Independent


@dataclass(frozen=True, eq=False)
class Panel:
    """Clustered data, and the model to fit to them."""

    sample: Sample
    X: Array
    offset: Array
    clusters: Array
    time: Array | None
    family: Family
    correlation: str
    alpha: float | None

    def _working(self, kept: Array | None, weights: Array, freq: Array) -> Independent:
        if self.correlation == "independence":
            return Independent()
        clusters, time = take(kept, self.clusters, self.time)

        def refuse(rows: Array, fault: str) -> None:
            if len(rows):
                row = self.sample.rows.label(int(rows[0] if kept is None else kept[rows[0]]))
                raise InputError(f"With correlation={self.correlation!r}, {fault.format(row)}")

        refuse(
            np.flatnonzero(splits(weights, clusters)),
            "weights must be constant within a cluster, but that of {} differs from its cluster's. Weights "
            "that vary would bias the estimates; use correlation='independence' for them.",
        )
        if self.correlation == "exchangeable":
            return Exchangeable(clusters, freq)
        working = Autoregressive(clusters, time)
        refuse(
            np.append(working.repeated, np.flatnonzero(freq > 1)),
            "a cluster has one row at each time, but the time of {} is repeated, in the data or by freq.",
        )
        return working

    def solve(self, start: Array, multipliers: Array | float = 1.0) -> Solution:
        """Alternate a step of Fisher's scoring with the moment estimates of the scale and of α."""
        (weights, freq), link = self.sample.weights_and_freq, self.family.link
        kept = positive(weights * freq * multipliers)
        y, X, offset, weights, freq = take(
            kept, self.sample.y, self.X, self.offset, weights * multipliers, freq
        )
        working, mass = self._working(kept, weights, freq), weights * freq
        if self.alpha is not None and not working.lowest < self.alpha < 1:
            raise InputError(f"With these clusters, alpha must lie between {working.lowest:.3g} and 1.")
        Z, upper = orthonormal(
            X, self.sample.names, "is a combination of the columns before it. Leave it out."
        )
        gamma, step, pace, last = upper @ start, np.zeros(len(start)), 1.0, np.zeros(len(start))
        for _ in range(500):
            eta = Z @ gamma + offset
            mu = link.inverse(eta)
            root_precision = np.broadcast_to(np.sqrt(self.family.precision(mu)), len(y))
            residuals, slope = (y - mu) * root_precision, link.derivative(eta) * root_precision
            if not np.isfinite(scale := float(mass @ residuals**2 / mass.sum())):
                step /= 2  # a mean is out of range
                gamma = gamma - step
                continue
            wanted = (
                working.estimate(residuals / np.sqrt(scale or 1), weights)
                if self.alpha is None
                else self.alpha
            )
            alpha = wanted if working.lowest < wanted < 1 else 0.99 * (1 if wanted > 0 else working.lowest)
            gradient = Z * slope[:, None]
            solved = working.solve(alpha, gradient)
            score, bread = (mass * residuals) @ solved, (solved * mass[:, None]).T @ gradient
            try:
                step = np.linalg.solve(bread, score)
            except np.linalg.LinAlgError:
                break
            if abs(step @ score) <= 1e-20 * scale * mass.mean() + 1e-27 * (gamma @ bread @ gamma):
                if alpha != wanted:
                    raise ConvergenceError(
                        f"The working correlation is estimated as {wanted:.3g}, which is not possible for "
                        "these clusters. Fix it with alpha=, or use correlation='independence'."
                    )
                instruments = np.zeros(self.X.shape)
                instruments[slice(None) if kept is None else kept] = (
                    solved * root_precision[:, None]
                ) @ upper
                return Solution(np.linalg.solve(upper, gamma), instruments, alpha, scale, working)
            pace = pace / 2 if last @ score < -0.7 * abs(last @ bread @ last) else pace  # it is oscillating
            last, step = step, pace * step
            gamma = gamma + step
        raise ConvergenceError(
            "The estimates and the working correlation did not settle. Fix it with alpha=, or use "
            "correlation='independence'.",
            [np.linalg.solve(upper, gamma)],
        )

    def refit(self, start: Array, multipliers: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.solve(start, multipliers).beta
