"""Design-based covariance for stratified, multi-stage samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.base import Meat, Sandwich
from esteq.cov.columns import Column, several
from esteq.cov.options import one_of, positive
from esteq.cov.variance import Variance
from esteq.data.base import Data
from esteq.data.groups import Groups, compact, cross, sum_by
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence
from esteq.influence.scores import Scores
from esteq.linalg.matrices import gram, scale_rows

LONELY = ("fail", "remove", "certainty", "adjust", "average")
CERTAIN = 1e-7  # a sampling fraction this near one is one, as in R's survey package


class Stage(NamedTuple):
    """One stage of sampling: units drawn within strata. The strata of a later stage are earlier units."""

    units: Groups  # for the rows of ψ
    strata: Array  # of each unit
    copies: Array  # how many units each one stands for
    factors: Array  # of each stratum's sum of squares
    lonely: Array  # whether each stratum has one unit, and that one was not taken with certainty
    shares: Array  # of each stratum's variance with replacement: the finite-population correction

    @property
    def sizes(self) -> Array:
        return np.bincount(self.strata, self.copies)


class Survey(Sandwich):
    r"""Linearisation covariance for a complex survey. Pass the sampling weights to the fit, as `weights=`.

    The meat is $\sum_h (1 - f_h) \frac{n_h}{n_h - 1} \sum_g (\psi_{hg} - \bar\psi_h)(\psi_{hg} -
    \bar\psi_h)^\top$, over the totals of the $n_h$ PSUs in each stratum. Tests use t with PSUs minus
    strata degrees of freedom. For a domain, give the other rows weight zero: their PSUs stay in the design,
    but add no degrees of freedom.

    Parameters
    ----------
    strata : column or list of columns, optional
        Several are crossed.
    psu : column or list of columns, optional
        The primary sampling units, or the units of each stage in turn. Labels may repeat between strata.
        By default each row is a unit.
    fpc : number, column or list of columns, optional
        For each stage, the number of units in the stratum's population, or, if no value is above 1, the
        sampling fraction. Without it, sampling is taken to be with replacement.
    lonely : {"fail", "remove", "certainty", "adjust", "average"}
        What a stratum with one PSU adds to the variance, as in R's `survey.lonely.psu`. "fail" refuses it;
        "remove" and "certainty" add nothing; "adjust" adds the square of the PSU's own total, which is
        conservative; "average" adds the average of the other strata. A lone unit of a later stage adds nothing.

    Examples
    --------
    >>> import esteq
    >>> design = esteq.cov.Survey(strata=list("aabb"), fpc=[10, 10, 20, 20])
    >>> y, weights = [1, 2, 4, 7], [5, 5, 10, 10]
    >>> esteq.fit(lambda y, mean: y - mean, y, init=0, weights=weights, cov=design).se.round(4)
    array([0.9603])
    """

    _sums_by_label = True

    @checks_keywords
    def __init__(self, strata: Any = None, psu: Any = None, fpc: Any = None, *, lonely: str = "fail") -> None:
        self.lonely = one_of(lonely, "choice for a stratum with one PSU", LONELY)
        self.fpc = positive(fpc, "fpc") if isinstance(fpc, Real) else None
        units = {} if psu is None else several("psu", psu)
        sizes = {} if fpc is None or self.fpc else several("fpc", fpc)
        if len(sizes) > max(len(units), 1):
            raise InputError(f"fpc has {len(sizes)} columns, one for each stage, so psu needs as many.")
        self._hold(({} if strata is None else several("strata", strata)) | units | sizes)

    @property
    def declares_dependence(self) -> bool:
        return True

    @property
    def is_design(self) -> bool:
        return True

    def of_rows(self, count: int) -> Self:
        """With one stratum of so many rows if it has no columns, so that rows which a fit drops stay in the design."""
        return self if self.columns else self.with_columns({"strata": np.zeros(count, np.intp)})

    def units(self, influence: Influence) -> Array:
        return next(self._stages(influence.data)).units.codes

    def meat(self, scores: Scores) -> Meat:
        data = scores.data
        stages = list(self._stages(data))
        totals = scores.totals(*(stage.units for stage in stages))
        meat = np.sum([_between(stage, sums) for stage, sums in zip(stages, totals, strict=True)], axis=0)
        notes: tuple[str, ...] = ()
        if count := sum(int(stage.lonely.sum()) for stage in stages):
            meat = meat + self._of_lonely(stages[0], totals[0], scores)
            notes = (
                f"There is only one unit in {count:,} of the strata, treated as lonely={self.lonely!r}.",
            )
        if data.freq is not None and not self._role("psu", data):
            notes += (
                "Each copy under freq= counts as a unit that was drawn. Sampling weights go in weights=.",
            )
        if data.weights is None and np.ptp(stages[0].shares) > CERTAIN:
            notes += (
                "The strata were sampled at different rates, but the fit has no weights=, so it does not estimate "
                "the population's value. Weights are not derived from fpc.",
            )
        rank, df = next((pair for stage in stages if (pair := _df(stage, data))[0]), (np.inf, np.inf))
        sizes, corrected = stages[0].sizes, self.fpc or self._role("fpc", data)
        description = (
            f"{sizes.sum():,.0f} PSUs in {len(sizes):,} {'strata' if len(sizes) > 1 else 'stratum'}, "
            + (f"{len(stages)} stages, " if len(stages) > 1 else "")
            + ("factor (1−f)·m/(m−1)" if corrected else "factor m/(m−1)")
            + " for the m units of a stratum"
        )
        rank = rank if len(stages) == 1 and not count else np.inf
        variance = Variance(meat, "survey", description, df, notes, rank)
        if not self._role("psu", data):
            return Meat(variance)
        variance = replace(variance, clusters=(stages[0].units.size,))
        drawn = _first_drawn(stages, data)
        sums = totals[0] if drawn is stages[0].units else scores.totals(drawn)[0]
        return Meat(variance, [("PSU", drawn, sums)])

    def _of_lonely(self, stage: Stage, totals: Array, scores: Scores) -> Array | float:
        """What the strata with one PSU add to the meat."""
        if self.lonely == "adjust":
            alone = stage.lonely[stage.strata]
            return gram(totals[alone], stage.factors[stage.strata[alone]])
        if stage.lonely.all():
            raise CovarianceError(
                "Every stratum has one PSU, so there is no variance within strata. Merge them in pairs, or use "
                "lonely='adjust'."
            )
        if self.lonely == "average":  # as in R, over the strata that each equation's domain reaches
            members, strata = scores.domains(totals.shape[1]), stage.strata[stage.units.codes]
            reached = sum_by(strata, members.astype(float), len(stage.lonely)) > 0
            others = reached[~stage.lonely].sum(axis=0)
            if not others.all():
                raise CovarianceError(
                    "Every stratum that has a row of the domain has one PSU, so there is no variance to average. "
                    "Merge them in pairs, or use lonely='adjust'."
                )
            inflation = np.sqrt(reached.sum(axis=0) / others)
            return _between(stage, totals) * (np.outer(inflation, inflation) - 1)
        return 0.0

    def _stages(self, data: Data) -> Iterator[Stage]:
        """The stages that add variance. The design includes the rows that a formula dropped."""
        strata, units, populations = (self._role(role, data) for role in ("strata", "psu", "fpc"))
        rows, counts = _design_rows(strata + units + populations, data)
        if not units and data.freq is not None and not (len(counts) == data.n == len(np.unique(rows))):
            refuse_unknown_copies()
        present = np.flatnonzero(counts)
        whole = Groups(np.zeros(len(counts), np.intp), 1)
        ways = [compact(column.codes, present) for column in strata]
        parents = reduce(partial(cross, kept=present), ways or [whole])
        reached = np.ones(parents.size)  # the chance that each parent was drawn
        for depth in range(max(len(units), 1)):
            own = compact(units[depth].codes if units else np.arange(len(counts)), present)
            groups = cross(parents, own, present)
            first = groups.first_rows(present)
            within, copies = parents.codes[first], np.ones(groups.size) if units else counts[first]
            sizes = np.bincount(within, copies)
            labels, example = strata + units[:depth], parents.first_rows(present)

            fractions = np.zeros(parents.size)
            if depth < len(populations) or (self.fpc and not depth):
                given = populations[depth].numbers if populations else np.full(len(counts), self.fpc)
                varies = present[given[present] != given[example][parents.codes[present]]]
                if len(varies):
                    place = _place(labels, varies[0])
                    raise InputError(f"fpc must be constant in {place}, but it varies there.")
                fractions = _fractions(given[example], sizes, labels, example)
            shares = reached * (1 - fractions)
            if (lonely := (sizes == 1) & (shares > CERTAIN)).any() and self.lonely == "fail":
                others = f" (as have {lonely.sum() - 1} more)" if lonely.sum() > 1 else ""
                place = _place(labels, example[lonely.argmax()])
                raise CovarianceError(
                    f"There is only one {'unit' if depth else 'PSU'} in {place}{others}, so its variance "
                    "cannot be estimated. Merge it with a similar one, choose a rule such as lonely='adjust', or, "
                    "if the unit was taken with certainty, say so in fpc."
                )
            factors = shares * sizes / np.maximum(sizes - 1, 1)
            yield Stage(Groups(groups.codes[rows], groups.size), within, copies, factors, lonely, shares)
            parents, reached = groups, (reached * fractions)[within]
            if not reached.any():
                return


def refuse_unknown_copies() -> None:
    """Without PSUs each copy is a unit of the design, and a fit knows the `freq` of its own rows alone."""
    if not is_reviving():
        raise CovarianceError(
            "Without psu=, each copy under freq= is a unit of the design, but some rows were dropped, or have another "
            "freq in another fit, so the design's size is not known. Give rows weight zero in place of dropping "
            "them, or repeat the rows."
        )


def _design_rows(columns: list[Column], data: Data) -> tuple[Array, Array]:
    """Where ψ's rows are among the columns' rows, and how many times each of those is in the design."""
    for column in columns:
        column.align(column.codes, column.codes < 0, data)
    counts = np.ones(len(columns[0].codes) if columns else data.n)
    rows = np.arange(data.n) if not columns or columns[0].rows is None else columns[0].rows
    if data.freq is not None:
        counts[rows] = data.freq
    for column in columns:
        counts[column.codes < 0] = 0
    return rows, counts


def _first_drawn(stages: list[Stage], data: Data) -> Groups:
    """Each row's unit at the first stage that left it to chance. A certainty PSU owes its variance to the next."""
    first = stages[0]
    if len(stages) == 1 or first.factors.all():
        return first.units
    codes, start = np.zeros_like(first.units.codes), 0
    for stage in reversed(stages):
        is_drawn = stage.factors[stage.strata[stage.units.codes]] > 0
        codes = np.where(is_drawn | (stage is stages[-1]), start + stage.units.codes, codes)
        start += stage.units.size
    return compact(codes, data.kept)


def first_stage(columns: Mapping[str, Column], fpc: float | None, data: Data) -> Stage:
    """That of the whole design, with the PSUs that a domain does not reach."""
    return next(Survey(fpc=fpc, lonely="remove")._holding(columns)._stages(data))


def _place(labels: list[Column], position: int) -> str:
    words = [f"{column.what.replace('strata', 'stratum')} {column.quote(position)}" for column in labels]
    return ", ".join(words) or "the sample"


def _fractions(given: Array, sizes: Array, labels: list[Column], example: Array) -> Array:
    if given.min() >= 0 and given.max() <= 1:
        return given
    if (short := given < sizes * (1 - CERTAIN)).any():
        at = short.argmax()
        raise InputError(
            f"fpc is {given[at]:g} in {_place(labels, example[at])}, from which {sizes[at]:g} units were "
            "drawn. Give the number of units in the population throughout, or the sampling fraction."
        )
    return np.minimum(sizes / given, 1)


def _between(stage: Stage, totals: Array) -> Array:
    means = sum_by(stage.strata, totals, len(stage.factors)) / stage.sizes[:, None]
    deviations = scale_rows(totals, 1 / stage.copies) - means[stage.strata]
    return gram(deviations, stage.copies * stage.factors[stage.strata])


def _df(stage: Stage, data: Data) -> tuple[float, float]:
    """Units minus strata: all those in the strata that the domain reaches, and those that it reaches itself."""
    reached = np.bincount(stage.units.codes[data.counted], minlength=stage.units.size) > 0
    strata = np.unique(stage.strata[reached])
    return float((stage.sizes - 1)[strata].sum()), max(float(stage.copies[reached].sum() - len(strata)), 1.0)
