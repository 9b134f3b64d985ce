"""The pairs, cluster, Bayesian and wild score bootstraps."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.options import one_of, whole
from esteq.cov.resampling import Resampling, shifts_of
from esteq.cov.variance import Variance
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence, Need
from esteq.limits import require_memory
from esteq.linalg.matrices import gram

KINDS = {"pairs": "pairs", "bayesian": "Bayesian", "wild": "wild score"}


class Bootstrap(Resampling):
    """The sample covariance of bootstrap replicates.

    Parameters
    ----------
    replicates : int
    kind : {"pairs", "bayesian", "wild"}
        "pairs" draws rows or clusters with replacement, and "bayesian" gives them Dirichlet weights; both
        solve again, starting from the estimates. "wild" gives each score a random sign and takes one
        Newton step, so it needs no refits.
    cluster : column, optional
        Labels of the clusters to draw whole. Tests then use t(G−1). By default, those that the fit has, or
        else rows. `False` asks for rows in any case.
    seed : int or numpy.random.Generator, optional
        By default one is drawn, and shown in the display. Results do not depend on `workers`.
    max_failed : float
        The share of replicates that may have no root. They are left out, with a warning; more are an error.
        A parameter that is undetermined in more than this share has its error withheld.
    workers : int, optional
        The number of processes. By default, all cores are used if the refits are slow enough to gain.

    Examples
    --------
    >>> import esteq
    >>> wild = esteq.cov.Bootstrap(99_999, kind="wild", seed=1)
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cov=wild).se.round(2)
    array([1.15])
    """

    @checks_keywords
    def __init__(
        self,
        replicates: int = 999,
        kind: str = "pairs",
        *,
        cluster: Any = None,
        seed: int | np.random.Generator | None = None,
        max_failed: float = 0.1,
        workers: int | None = None,
    ) -> None:
        super().__init__(cluster, workers)
        self.replicates = whole(replicates, "replicates", 2)
        self.kind = one_of(kind, "kind of bootstrap", KINDS)
        if isinstance(seed, np.random.Generator):
            seed = int(seed.integers(2**32))
        self.seed = secrets.randbits(32) if seed is None else whole(seed, "seed", 0)
        if not (isinstance(max_failed, Real) and 0 <= max_failed < 1):
            raise InputError(
                f"max_failed is a share of the replicates, from 0 to below 1; got {max_failed!r}."
            )
        self.max_failed: float = float(max_failed)

    @property
    def needs(self) -> tuple[Need, ...]:  # type: ignore[override]
        return () if self.kind == "wild" else (Need.REFITS,)

    def estimate(self, influence: Influence) -> Variance:
        require_memory(self.replicates * len(influence.params), "Keeping the replicates", "Ask for fewer.")
        units, notes, lost = (
            self._population(influence.data),
            self._notes,
            np.zeros(len(influence.params), bool),
        )
        if self.kind == "wild":
            effects = influence.scores.totals(units.groups)[0] @ influence.inverse.T
            shifts = np.vstack(
                [signs @ effects for signs in _signs(self.seed, units.copies, self.replicates)]
            )
            estimates = influence.params + shifts @ influence.basis.T
        else:
            draw = partial(_draw, self.kind, self.seed, units.copies)
            estimates, failures = self._refit(influence, units, draw, self.replicates)
            # A parameter that is often undetermined loses its own error. One that seldom is costs those replicates.
            missing = np.isnan(estimates)
            lost = missing.sum(axis=0) - len(failures) > self.max_failed * self.replicates
            if missing[:, ~lost].any(axis=1).mean() > self.max_failed:  # as with many rare categories
                lost = missing.sum(axis=0) > len(failures)
            for number in np.flatnonzero(missing[:, ~lost].any(axis=1)).tolist():
                failures.setdefault(number, "It leaves a parameter undetermined.")
            notes += self._report(failures)
            shifts = shifts_of(np.delete(estimates, list(failures), axis=0), influence)
        matrix = gram(shifts - shifts.mean(axis=0)) / (len(shifts) - 1)
        return Variance(
            matrix,
            "bootstrap",
            f"{KINDS[self.kind]}, {units.count:,} {self._noun}s, {len(shifts):,} replicates, seed {self.seed}, "
            "no small-sample factor",
            df=units.count - 1 if self._columns else np.inf,
            notes=notes,
            rank=min(units.count, len(shifts)) - 1,
            not_estimable=self._not_estimable(influence, units, matrix, lost),
            replicates=estimates,
            clusters=(units.count,) if self._columns else (),
        )

    def _report(self, failures: dict[int, str]) -> tuple[str, ...]:
        if not failures:
            return ()
        count = f"{len(failures):,} of {self.replicates:,} bootstrap replicates failed"
        if len(failures) > min(self.max_failed * self.replicates, self.replicates - 2):
            raise CovarianceError(
                f"{count}, too many to leave a fair sample. Use kind='bayesian', which leaves no "
                f"row out, or raise max_failed. The first failure: {next(iter(failures.values()))}"
            )
        note = f"{count} and were left out, so these errors may be too small."
        warnings.warn(note, RuntimeWarning, stacklevel=2)
        return (note,)


def _signs(seed: int, copies: Array, replicates: int) -> Iterator[Array]:
    """Batches of replicates, each with the mean of random signs over the copies of each unit."""
    rng, batch = np.random.default_rng(seed), max(1, 2**19 // len(copies))
    for done in range(0, replicates, batch):
        shape = min(batch, replicates - done), len(copies)
        if (copies == 1).all():
            yield 2.0 * rng.integers(2, size=shape, dtype=bool) - 1
        else:
            yield 2 * rng.binomial(copies.astype(int), 0.5, shape) / copies - 1


def _draw(kind: str, seed: int, copies: Array, number: int) -> Array:
    """One replicate's multiplier for each unit: the mean of those of its copies."""
    rng, count = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[number])), round(copies.sum())
    if kind == "bayesian":
        weights = rng.standard_gamma(copies)
        return weights * (count / weights.sum()) / copies
    if count == len(copies):
        return np.bincount(rng.integers(count, size=count), minlength=count).astype(float)
    return rng.multinomial(count, copies / count) / copies
