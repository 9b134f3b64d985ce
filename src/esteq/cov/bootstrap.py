"""The pairs, cluster, stratified, block, Bayesian and wild score bootstraps."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.columns import several
from esteq.cov.deletion import Deletion
from esteq.cov.draws import in_blocks, in_strata, simple
from esteq.cov.hac import HAC
from esteq.cov.options import one_of, whole
from esteq.cov.periods import periods, require_dates_in_order
from esteq.cov.resampling import Population, Resampling, shifts_of
from esteq.cov.self_fitted import HIDDEN
from esteq.cov.studentise import replicate_sandwich
from esteq.cov.variance import Variance
from esteq.cov.wild import WEIGHTS, wild_weights
from esteq.data.base import Data
from esteq.data.groups import compact
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence, Need
from esteq.limits import require_memory
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE

KINDS = {"pairs": "pairs", "bayesian": "Bayesian", "wild": "wild score"}


class Bootstrap(Resampling):
    """The sample covariance of bootstrap replicates.

    Parameters
    ----------
    replicates : int
    kind : {"pairs", "bayesian", "wild"}
        "pairs" draws rows or clusters with replacement, and "bayesian" gives them Dirichlet weights; both
        solve again, starting from the estimates. "wild" needs no refits: it gives a random sign to each
        unit's effect, with the correction and the degrees of freedom of "small-sample".
    cluster : column, optional
        Labels of the clusters to draw whole. Tests then use t(G−1). By default, those that the fit has, or
        else rows. `False` asks for rows in any case.
    strata : column or list of columns, optional
        Draw within these groups, so that each keeps its size. Of m units, m − 1 are drawn and scaled up (Rao and
        Wu, 1988), which keeps the variance right in small strata.
    block : int, optional
        Draw runs of this many consecutive periods: the moving-block bootstrap, wrapped round at the end so that
        every period is as likely.
    time : column, optional
        With `block`, the period of each row, as for `HAC`. By default the rows are in order.
    weights : {"rademacher", "webb"}
        The wild bootstrap's: a sign, or one of Webb's six values.
    seed : int or numpy.random.Generator, optional
        By default one is drawn, and shown in the display. Results do not depend on `workers`.
    max_failed : float
        The share of replicates that may have no root. They are left out, with a warning; more are an error.
        A parameter that is undetermined in more than this share has its error withheld.
    workers : int, optional
        The number of cores to use. By default, all are used if the refits are slow enough to gain.

    Examples
    --------
    >>> import esteq
    >>> wild = esteq.cov.Bootstrap(99_999, kind="wild", seed=1)
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cov=wild).se.round(1)
    array([1.3])
    """

    @checks_keywords
    def __init__(
        self,
        replicates: int = 999,
        kind: str = "pairs",
        *,
        cluster: Any = None,
        strata: Any = None,
        block: int | None = None,
        time: Any = None,
        weights: str = "rademacher",
        seed: int | np.random.Generator | None = None,
        max_failed: float = 0.1,
        workers: int | None = None,
    ) -> None:
        super().__init__(cluster, workers)
        self.replicates = whole(replicates, "replicates", 2)
        self.kind = one_of(kind, "kind of bootstrap", KINDS)
        self.block = None if block is None else whole(block, "block", 1)
        self.weights = one_of(weights, "wild weights", WEIGHTS)
        if self.weights != "rademacher" and self.kind != "wild":
            raise InputError("weights= chooses the wild bootstrap's, so it needs kind='wild'.")
        if (block or strata is not None) and self.kind != "pairs":
            raise InputError("strata= and block= say how rows are drawn, so they need kind='pairs'.")
        if block and (strata is not None or self.is_clustered):
            raise InputError("block= draws whole periods, so it cannot go with strata= or cluster=.")
        if time is not None and not block:
            raise InputError(
                "time= orders the rows for a block bootstrap. Give block=, its length in periods."
            )
        self._hold({**self.columns, **({} if strata is None else several("strata", strata)), "time": time})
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

    @property
    def gap(self) -> float:  # type: ignore[override]
        return NEAR_ONE if self.kind == "wild" else HIDDEN

    @property
    def declares_dependence(self) -> bool:
        return bool(self._columns or self.block)

    @property
    def takes_clusters(self) -> bool:
        return super().takes_clusters and not self.block

    @property
    def draws_independently(self) -> bool:
        return super().draws_independently and not self.block

    @property
    def inherits(self) -> bool:
        return self.cluster is not False and not self._columns if self.block else super().inherits

    def after(self, declared: Covariance) -> Self:
        if not self.block:
            return super().after(declared)
        if isinstance(declared, HAC | Bootstrap) and "time" in declared._columns:
            return self._holding({"time": declared._columns["time"]})
        if declared._columns:
            raise InputError(
                f"This fit has {declared!r}, but block= would take its rows for one series in order. Give each "
                "row's period as time=, or confirm the order with cluster=False."
            )
        return self

    @property
    def _keeps_strata(self) -> bool:  # type: ignore[override]
        return self.kind == "pairs"

    @property
    def takes_rows_for_periods(self) -> bool:
        return bool(self.block) and "time" not in self._columns

    def _population(self, data: Data) -> Population:
        """For blocks, the periods in order. Copies of a row share its period."""
        if not self.block:
            return super()._population(data)
        if (time := self._columns.get("time")) is None:
            require_dates_in_order(data, repr(self))
        groups = periods(time, data).groups if time else compact(np.arange(data.n), data.kept)
        if 2 * self.block > groups.size:
            raise CovarianceError(
                f"Blocks of {self.block:,} are over half of the {groups.size:,} periods, so every resample would "
                "be much the same. Use shorter blocks: about the cube root of the periods, or a few times that."
            )
        return Population(groups, groups.first_rows(data.kept), np.ones(groups.size))

    def _scheme(self, data: Data, units: Population) -> tuple[Callable[[int], Array], str, float]:
        """Each replicate's multipliers by its number, the units in words, and their degrees of freedom."""
        if self.block:
            words = f"{units.count:,} periods in blocks of {self.block:,}"
            return partial(in_blocks, self.seed, units.count, self.block), words, np.inf
        words = f"{units.count:,} {self._noun}s"
        if (strata := self._strata(data, units)) is None:
            df = units.count - 1 if self.is_clustered else np.inf
            return partial(simple, self.kind, self.seed, units.copies, units.count), words, df
        draw, count = in_strata(self.seed, *strata), len(strata.sizes)
        df = max(units.count - count, 1) if self.is_clustered else np.inf
        return lambda number: draw(number)[: units.groups.size], f"{words} {strata.in_words}", df

    def estimate(self, influence: Influence) -> Variance:
        require_memory(self.replicates * len(influence.params), "Keeping the replicates", "Ask for fewer.")
        units, notes = self._population(influence.data), tuple[str, ...]()
        draw, words, df = self._scheme(influence.data, units)
        lost, degrees = np.zeros(len(influence.params), bool), None
        failures: dict[int, str] = {}
        if self.kind == "wild":
            if units.count < 2:
                raise CovarianceError("The wild bootstrap needs two rows or more.")
            # Plain scores are too small in units of high leverage (MacKinnon, Nielsen and Webb, 2023).
            degrees, df = Deletion(influence, units.groups, units.copies).degrees(), units.count - 1
            shifts = np.vstack([sums @ degrees.effects for sums in self._wild_sums(units.copies)])
            estimates = influence.params + shifts @ influence.basis.T
        else:
            estimates, failures = self._refit(influence, units, draw, self.replicates)
            lost = self._lost(estimates, failures)
            notes = self._report(failures)
            shifts = shifts_of(estimates, influence)
            shifts[list(failures)] = np.nan
        solved = np.delete(shifts, list(failures), axis=0)
        matrix = gram(solved - solved.mean(axis=0)) / (len(solved) - 1)
        factor = "corrected for leverage" if degrees else "no small-sample factor"
        description = f"{KINDS[self.kind]}, {words}, {len(solved):,} replicates, seed {self.seed}, {factor}"
        variance = Variance(matrix, "bootstrap", description, df, notes, rank=len(solved) - 1)
        variance = replace(variance, replicates=estimates, degrees=degrees, shifts=shifts)
        return self._finished(variance, influence, units, lost)

    def _lost(self, estimates: Array, failures: dict[int, str]) -> Array:
        """Marks the parameters that are often undetermined. One that seldom is adds those replicates to `failures`."""
        missing = np.isnan(estimates)
        lost = missing.sum(axis=0) - len(failures) > self.max_failed * self.replicates
        if missing[:, ~lost].any(axis=1).mean() > self.max_failed:  # as with many rare categories
            lost = missing.sum(axis=0) > len(failures)
        for number in np.flatnonzero(missing[:, ~lost].any(axis=1)).tolist():
            failures.setdefault(number, "It leaves a parameter undetermined.")
        return lost

    def _wild_sums(self, copies: Array) -> Iterator[Array]:
        """Batches of replicates, each with the sum of the random weights of the copies of each unit."""
        if (copies == 1).all():
            yield from wild_weights(self.weights, len(copies), self.replicates, self.seed, enumerated=False)
            return
        rng, values = np.random.default_rng(self.seed), WEIGHTS[self.weights]
        for _ in range(self.replicates):
            yield (rng.multinomial(copies.astype(int), np.full(len(values), 1 / len(values))) @ values)[None]

    def sandwiches(self, influence: Influence, variance: Variance) -> Iterator[Array]:
        """The plain sandwich of the data, and then that of each replicate, for the bootstrap-t."""
        units = self._population(influence.data)
        assert variance.replicates is not None
        if variance.degrees is not None:
            effects = variance.degrees.effects
            yield (plain := gram(effects, units.copies))
            for sums in chain.from_iterable(self._wild_sums(units.copies)):
                shift = sums @ effects
                squares = gram(effects, sums**2) if units.count == len(effects) else plain
                yield squares - np.outer(shift, shift) / units.count
            return
        draw = self._scheme(influence.data, units)[0]
        least, (totals,) = self._least(influence, units), influence.scores.totals(units.groups)
        yield influence.sandwich(gram(totals, 1 / units.copies))
        for number, estimates in enumerate(variance.replicates):
            multipliers = np.maximum(draw(number), least)
            yield replicate_sandwich(influence, units.groups, units.copies, totals, multipliers, estimates)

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
