"""The outcome of a hypothesis test."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from esteq.results.display import numbers
from esteq.results.display.sheet import Displayed, Sheet
from esteq.results.frozen import Stored
from esteq.results.hypotheses.distributions import TWO_SIDED, tail


def _p(pvalue: float) -> str:
    text = numbers.probability(pvalue)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


@dataclass(frozen=True, repr=False)
class Test(Stored, Displayed, kind="Test"):
    """A statistic that is χ² under the null hypothesis, or F where `denominator` is finite.

    That of a one-sided test, or of a bootstrap test of one restriction, is the signed root: z or t.

    Attributes
    ----------
    title : str
    statistic : float
    df : float
        The degrees of freedom of χ², or of the numerator of F.
    denominator : float
        The degrees of freedom of the denominator of F.
    permutation_pvalue : float or None
        For White's test of least squares, a p-value that keeps its size with heavy-tailed errors too.
    alternative : {"two-sided", "less", "greater"}

    Examples
    --------
    >>> round(Test("Example", 5.99, 2).pvalue, 3)
    0.05
    """

    title: str
    statistic: float
    df: float
    denominator: float = math.inf
    facts: Sequence[tuple[str, str]] = ()
    permutation_pvalue: float | None = None
    alternative: str = TWO_SIDED

    __test__ = False  # not one for pytest to collect

    @property
    def pvalue(self) -> float:
        """The probability of a more extreme statistic under the null hypothesis."""
        from scipy.special import chdtrc, fdtrc

        if self.alternative != TWO_SIDED:
            return float(tail(np.array(self.statistic), np.array(self.denominator), self.alternative))
        if math.isinf(self.denominator):
            return float(chdtrc(self.df, self.statistic))
        return float(fdtrc(self.df, self.denominator, self.statistic))

    def _outcome(self) -> str:
        if self.alternative != TWO_SIDED:
            name = "z" if math.isinf(self.denominator) else f"t({numbers.degrees(self.denominator)})"
            return f"{name} = {numbers.statistic(self.statistic)}, one-sided {_p(self.pvalue)}"
        df = ", ".join(numbers.degrees(df) for df in (self.df, self.denominator) if math.isfinite(df))
        name = "chi2" if math.isinf(self.denominator) else "F"
        statistic = f"{name}({df}) = {numbers.statistic(self.statistic)}"
        if self.permutation_pvalue is None:
            return f"{statistic}, {_p(self.pvalue)}"
        return f"{_p(self.permutation_pvalue)} by permutation; {statistic}, asymptotic {_p(self.pvalue)}"

    def _sheet(self) -> Sheet:
        return Sheet(f"{self.title}: {self._outcome()}", facts=self.facts)


@dataclass(frozen=True, repr=False)
class BootstrapTest(Test, kind="BootstrapTest"):
    """A test whose p-value is the share of resampled statistics that are at least as extreme."""

    share: float = math.nan

    @property
    def pvalue(self) -> float:
        return self.share

    def _outcome(self) -> str:
        sided = "" if self.alternative == TWO_SIDED else "one-sided "
        return (
            f"{'t' if self.df == 1 else 'F'} = {numbers.statistic(self.statistic)}, {sided}{_p(self.share)}"
        )
