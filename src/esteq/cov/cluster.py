"""Rows that are dependent within clusters."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance, Meat, Sandwich, residual_df
from esteq.cov.columns import Column, several
from esteq.cov.corrections import fay_graubard, leverage_corrected
from esteq.cov.options import one_of
from esteq.cov.self_fitted import HIDDEN
from esteq.cov.variance import Variance
from esteq.data.base import Data
from esteq.data.groups import Groups, cross
from esteq.errors import CovarianceError, InputError, PsiError
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Scores
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE

FACTORS = {"CR0": "no small-sample factor", "CR1": "factor G/(G−1)", "CR1S": "factor G/(G−1)·(n−1)/(n−k)"}
KINDS = (*FACTORS, "CR2", "CR3", "FG")
NEGATIVE = "The multiway variance is zero or negative, as it can be with few clusters."


class Cluster(Sandwich):
    r"""Cluster-robust covariance, in one dimension or several crossed ones.

    The meat is $\sum_g \psi_g \psi_g^\top$, where $\psi_g$ is the sum of ψ over cluster g.
    Several dimensions are combined by inclusion and exclusion.

    Parameters
    ----------
    *ids : columns
        A label of any type for each row, in any order; one column for each dimension.
    kind : {"CR1", "CR0", "CR1S", "CR2", "CR3", "FG"}
        CR0 has no factor, CR1 has G/(G−1), and CR1S (Stata's) also has (n−1)/(n−k). CR2 and CR3 correct
        for each cluster's leverage, and FG is Fay and Graubard's correction; these take one dimension.
        CR2 has Satterthwaite degrees of freedom and the HTZ joint test. The others use t(G−1).
    clip : bool
        Whether to set to zero the negative eigenvalues that several dimensions can give.

    Examples
    --------
    >>> import esteq
    >>> y, site = [1, 2, 4, 7, 3, 9], list("abcabc")
    >>> esteq.fit(lambda y, mean: y - mean, y, init=0, cov=esteq.cov.Cluster(site)).se.round(4)
    array([1.1667])
    """

    _sums_by_label = True

    @checks_keywords
    def __init__(self, *ids: Any, kind: str = "CR1", clip: bool = True) -> None:
        self.kind, self.clip = one_of(kind, "kind of cluster covariance", KINDS), bool(clip)
        if misplaced := [value for value in ids if isinstance(value, str) and value in KINDS]:
            raise InputError(f"The kind of a cluster covariance is a keyword: pass kind={misplaced[0]!r}.")
        self._hold(several("cluster", *ids))

    def __repr__(self) -> str:
        return f"Cluster(..., kind={self.kind!r})"

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return list(self.columns.values()), super()._arguments()[1]

    def of_kind(self, kind: str) -> Cluster:
        """The same clusters under another kind."""
        other = copy.copy(self)
        other.kind = kind
        return other

    @property
    def _needs_all_rows(self) -> str:  # type: ignore[override]
        why = "it corrects for each cluster's leverage, which takes its rows together"
        return "" if self.kind in FACTORS else why

    @property
    def needs(self) -> tuple[Need, ...]:  # type: ignore[override]
        return () if self.kind in FACTORS else (Need.DERIVATIVES, Need.LEVERAGE)

    @property
    def gap(self) -> float:  # type: ignore[override]
        return NEAR_ONE if self.kind in ("CR2", "CR3") else HIDDEN

    def require_independent(self, influence: Influence) -> None:
        """Rows that share a cluster in any one dimension are allowed to be dependent."""
        *others, last = self._role("cluster", influence.data)
        for column in others:
            with suppress(PsiError, CovarianceError):
                return influence.require_independent(partial(_codes, column, influence.data))
        return influence.require_independent(partial(_codes, last, influence.data))

    def variance_of_sum(self, scores: Scores) -> Array:
        return (Sandwich if self.kind in FACTORS else Covariance).variance_of_sum(self, scores)

    def estimate(self, influence: Influence) -> Variance:
        if self.kind in FACTORS:
            return super().estimate(influence)
        column, *others = self._role("cluster", influence.data)
        if others:
            raise CovarianceError(f"{self.kind} is defined for one dimension of clusters. For more, use CR1.")
        groups = clusters(column, influence.data)
        if self.kind == "FG":
            return fay_graubard(influence, groups)
        return leverage_corrected(influence, column, groups, self.kind)

    def meat(self, scores: Scores) -> Meat:
        data = scores.data
        ways = [clusters(column, data) for column in self._role("cluster", data)]
        subsets = [subset for size in range(len(ways)) for subset in combinations(ways, size + 1)]
        terms, sums = [], scores.totals(*(_cells(subset, data) for subset in subsets))
        for subset, totals in zip(subsets, sums, strict=True):
            factor = 1 if self.kind == "CR0" else len(totals) / (len(totals) - 1)
            terms.append((-1) ** (len(subset) + 1) * factor * gram(totals))
        meat = np.sum(terms, axis=0)
        if self.kind == "CR1S":
            meat *= (data.nobs - 1) / residual_df(data.nobs, scores.counted(ways), "CR1S")

        sizes = [groups.size for groups in ways]
        description = f"{' × '.join(f'{size:,}' for size in sizes)} clusters, {FACTORS[self.kind]}"
        units = [("cluster", groups, totals) for groups, totals in zip(ways, sums, strict=False)]
        variance = Variance(meat, self.kind, description, min(sizes) - 1, clusters=tuple(sizes))
        if len(ways) > 1:
            return Meat(variance, units, NEGATIVE, self.clip)
        return Meat(replace(variance, rank=sizes[0] - 1), units)


def clusters(column: Column, data: Data) -> Groups:
    """The groups of a column of labels, of which there must be two or more."""
    groups = column.groups(data)
    if groups.size < 2:
        raise CovarianceError(
            f"{column.what} puts all rows in only one cluster, whose scores sum to zero by construction. "
            "Cluster at a finer level."
        )
    return groups


def _codes(column: Column, data: Data) -> Array:
    return clusters(column, data).codes


def _cells(ways: Sequence[Groups], data: Data) -> Groups:
    return reduce(lambda first, second: cross(first, second, data.kept), ways)
