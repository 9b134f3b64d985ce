"""The wild cluster bootstrap-t with the null imposed (Cameron, Gelbach and Miller, 2008), for any ψ.

At the restricted estimates, cluster g has the score s and the bread A_g. A draw multiplies each score by its
weight v, and takes one Newton step, δ = A⁻¹Σvs. That leaves each cluster the score vs − A_g δ, from which the
draw's standard error is made. With every weight 1, the same recipe gives the observed statistic. For least squares
this is the bootstrap of the restricted residuals exactly; otherwise it is the score bootstrap of Kline and Santos
(2012). Nothing is fitted again: as in Roodman et al. (2019), all the draws are one matrix product.
"""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple, cast

import numpy as np

from esteq._types import Array
from esteq.cov.cluster import clusters
from esteq.cov.options import one_of, whole
from esteq.cov.resampling import Resampling
from esteq.cov.wild import WEIGHTS, patterns, wild_weights
from esteq.data.groups import Totals, compact
from esteq.effects.profile import Profiled
from esteq.effects.wild import steps_of_effects
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need
from esteq.influence.root import RootInfluence
from esteq.limits import require_memory
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import scale_rows
from esteq.linalg.tolerances import ROUNDING
from esteq.results.hypotheses.distributions import TWO_SIDED, check_alternative, toward
from esteq.results.hypotheses.equations import NullEquations, Source
from esteq.results.hypotheses.nulls import null_of, under_null
from esteq.results.hypotheses.test import BootstrapTest, Test
from esteq.results.hypotheses.wald import alternative_facts
from esteq.system.system import Block

_TIED = 1e-10  # relative; statistics this close differ by rounding alone
_FEW_PATTERNS = 2**7  # with no more, p-values are too coarse for a test at 5%
_NO_EQUATIONS = (
    "The wild bootstrap of a stack needs smooth equations for each member, and one has only its covariance or its "
    "influence values, or jumps as a quantile does. Use confidence_set, or with_cov('small-sample')."
)


class Terms(NamedTuple):
    """What G clusters add to q contrasts. The leading axis of each is the contrast."""

    shares: Array  # (q, G): each cluster's share of the contrast's step
    steps: Array  # (q, G, k): its share of the step in the parameters
    slopes: Array  # (q, G, k): how much of its share a step in the parameters takes back


class Moments(NamedTuple):
    """The step of q contrasts in each of some draws, and its variance there. The first is the observed one."""

    gaps: Array  # (draws, q)
    variances: Array  # (draws, q, q)

    def mixed(self, mix: Array) -> Moments:
        """Those of one combination of the contrasts."""
        return Moments((self.gaps @ mix)[:, None], (self.variances @ mix @ mix)[:, None, None])

    def statistics(self) -> Array:
        """t for one contrast, and F for several."""
        count = self.gaps.shape[1]
        if count == 1:
            with np.errstate(all="ignore"):
                return self.gaps[:, 0] / np.sqrt(np.maximum(self.variances[:, 0, 0], 0))
        size = np.sqrt(self.variances[0].diagonal())
        inverses = np.linalg.pinv(self.variances / np.outer(size, size), hermitian=True)
        return np.einsum("bi,bij,bj->b", self.gaps / size, inverses, self.gaps / size) / count


class Units:
    """The clusters of one source, or else its rows."""

    def __init__(self, source: Source) -> None:
        if source.influence is None:
            raise CovarianceError(_NO_EQUATIONS)
        self.influence, self._places, declared = source.influence, source.places, source.declared
        data = source.influence.data
        data.require_all_rows("The wild bootstrap", "it draws a weight for each unit")
        self._copies = None  # how many independent units each row stands for, if not one
        if declared is None:
            self.influence.require_independent(lambda: None)
            self.noun, self._groups = "row", compact(np.arange(data.rows.n), data.kept)
            if data.freq is not None:
                self._copies = data.freq[self._groups.first_rows(data.kept)].astype(int)
        else:
            columns = declared._role("cluster", data)
            if len(columns) != 1 or (isinstance(declared, Resampling) and not declared.draws_independently):
                raise CovarianceError(
                    f"The wild bootstrap needs independent rows or one dimension of clusters, and this fit has "
                    f"{'several' if len(columns) > 1 else repr(declared)}. Name one, as in "
                    "fit.with_cov(cluster=labels).wild_test(...)."
                )
            self.noun, self._groups = "cluster", clusters(columns[0], data)
        self.count = self._groups.size if self._copies is None else int(self._copies.sum())

    def terms(self, moved: Influence | None, contrasts: Array) -> Terms:
        """Those of some contrasts of the result's directions, from this source's influence under the null."""
        if moved is None:
            raise CovarianceError(_NO_EQUATIONS)
        combinations, groups = contrasts[:, self._places] @ moved.inverse, self._groups
        require_memory(4 * self.count * contrasts.size, "Holding the scores that the wild bootstrap combines")
        route = moved.system.route if isinstance(moved, RootInfluence) else None
        # Rows without Jacobians of their own give nothing back, so each draw has the restricted scores' variance.
        has_slopes = isinstance(route, Profiled) or Need.LEVERAGE not in moved.lacks

        def sums(block: Block, codes: Array) -> Totals:
            columns = [block.scores]
            if has_slopes:
                left, right, _ = block.factors
                columns += [np.einsum("ri,rij->ij", left @ -row, right) for row in combinations]
            return Totals(codes, scale_rows(np.hstack(columns), block.freq), groups.size)

        totals = moved.scores.reduce(sums, groups.codes).result()
        scores, *parts = np.hsplit(totals, totals.shape[1] // moved.k)
        steps, slopes = np.zeros((2, len(contrasts), groups.size, contrasts.shape[1]))
        steps[..., self._places], slopes[..., self._places] = scores @ moved.inverse.T, parts or 0
        if isinstance(moved, RootInfluence) and isinstance(route, Profiled):
            left, nested = moved.system.left, cast(Any, self.influence.scores).nested([groups])
            own = combinations if left is None else combinations @ left
            more = steps_of_effects(cast(Any, route.at(moved.params)), own, groups, nested)
            steps, slopes = np.dstack([steps, more[0]]), np.dstack([slopes, more[1]])
        terms = Terms(combinations @ scores.T, steps, slopes)
        if (copies := self._copies) is None:
            return terms
        return Terms(*(np.repeat((part.T / copies[:, None]).T, copies, axis=1) for part in terms))

    def factor(self, label: str) -> float:
        """The small-sample factor of a covariance, if that is all that sets it apart from the plain one."""
        n, scores = self.influence.data.nobs, self.influence.scores
        if label == "HC1":
            return n / (n - scores.k)
        of_clusters = self.count / (self.count - 1) if label in ("CR1", "CR1S") else 1
        return (
            of_clusters * (n - 1) / (n - scores.counted([self._groups])) if label == "CR1S" else of_clusters
        )


class WildBootstrap:
    """A result's units, and one set of draws for them."""

    def __init__(self, equations: NullEquations, draws: int, seed: Any, weights: str) -> None:
        self._draws, self._kind = whole(draws, "draws", 1), one_of(weights, "kind of weights", WEIGHTS)
        if isinstance(seed, np.random.Generator):
            seed = int(seed.integers(2**32))
        self._seed = secrets.randbits(32) if seed is None else whole(seed, "seed", 0)
        self._equations, self._units = equations, [Units(source) for source in equations.sources]
        self.count = sum(units.count for units in self._units)
        self.is_enumerated = patterns(self._kind, self.count) <= self._draws
        self.draws = int(min(self._draws, patterns(self._kind, self.count)))

    def terms(self, beta: Array, rows: Array) -> Terms:
        """Those of the contrasts `rows @ beta`, at restricted estimates."""
        contrasts, influences = self._equations.contrasts(rows), self._equations.influences(beta)
        each = [units.terms(moved, contrasts) for units, moved in zip(self._units, influences, strict=True)]
        return Terms(*(np.concatenate(parts, axis=1) for parts in zip(*each, strict=True)))

    def factor(self) -> float:
        """That by which the result's covariance exceeds the plain one. Several sources have no one factor."""
        return self._units[0].factor(self._equations.estimate._variance.label) if len(self._units) == 1 else 1

    def moments(self, terms: Terms) -> Moments:
        """The products of the clusters' remaining shares are expanded, so that no draw needs a value for each."""
        shares, steps, slopes = terms
        q, count, k = steps.shape
        require_memory(self.draws * q * q + 2 * count * q * q * k, "Keeping the draws", "Ask for fewer.")
        crossed = np.einsum("ig,jgk->gijk", shares, slopes).reshape(count, -1)
        linear = np.hstack([np.ones((count, 1)), shares.T, *steps, crossed])
        quadratic = np.column_stack(
            [np.ones(count), np.einsum("ig,jg->gij", shares, shares).reshape(count, -1)]
        )
        squared_slopes = np.einsum("igk,jgl->ijkl", slopes, slopes, optimize=True)
        remaining = shares - np.einsum("igk,ik->ig", slopes, steps.sum(axis=1))
        gaps, variances = [shares.sum(axis=1)[None]], [(remaining @ remaining.T)[None]]
        for weights in wild_weights(self._kind, count, self._draws, self._seed):
            total, gap, step, cross = np.hsplit(weights @ linear, [1, 1 + q, 1 + q + q * k])
            squares = quadratic.sum(axis=0)[None] if self._kind == "rademacher" else weights**2 @ quadratic
            step = step.reshape(-1, q, k)
            taken = np.einsum("bijk,bjk->bij", cross.reshape(-1, q, q, k), step)
            back = np.einsum("ijbl,bjl->bij", step.swapaxes(0, 1)[:, None] @ squared_slopes, step)
            variance = squares[:, 1:].reshape(-1, q, q) - taken - taken.swapaxes(1, 2) + back
            # Equal weights give the observed statistic, which must not be left to rounding.
            equal = total[:, 0] ** 2 >= count * squares[:, 0] * (1 - ROUNDING)
            gap[equal], variance[equal] = np.sign(total[equal]) * gaps[0], variances[0]
            gaps.append(gap)
            variances.append(variance)
        return Moments(np.concatenate(gaps), np.concatenate(variances))

    def pvalue(self, statistics: Array, alternative: str = TWO_SIDED) -> float:
        """The observed statistic, which is the first, counts as a draw unless all the patterns are there."""
        turned = toward(statistics, alternative)
        as_extreme = ~(turned < turned[0] - _TIED * abs(turned[0]))
        return float(as_extreme[1:].mean() if self.is_enumerated else as_extreme.mean())

    def excess(self, statistics: Array, alpha: float) -> float:
        """The observed |t| over the draws' critical value: above one just where the p-value is alpha or less."""
        sizes = np.where(np.isnan(statistics), np.inf, abs(statistics))
        counted = sizes[1:] if self.is_enumerated else sizes
        others = np.sort(counted[counted != sizes[0]])[::-1]  # the rest are the observed one and its mirror
        room = int(alpha * len(counted) * (1 + ROUNDING)) - (len(counted) - len(others))
        return float(abs(statistics[0]) * (1 - _TIED) / others[room]) if room >= 0 else 0.0

    def facts(self) -> list[tuple[str, str]]:
        draws = (
            f"all {self.draws:,} patterns"
            if self.is_enumerated
            else f"{self.draws:,} draws, seed {self._seed}"
        )
        units = " and ".join(f"{units.count:,} {units.noun}s" for units in self._units)
        facts = [("Bootstrap", f"{self._kind.capitalize()} weights on {units}, {draws}")]
        if self._kind == "rademacher" and patterns(self._kind, self.count) <= _FEW_PATTERNS:
            least = f"no two-sided p-value is under {2 / 2**self.count:.3g}; weights='webb' gives finer ones"
            facts.append(("Note", least))
        return facts


def wild_test(
    result: Any, what: Any, value: Any, draws: int, seed: Any, weights: str, alternative: str
) -> Test:
    equations, function = under_null(result, what)
    bootstrap = WildBootstrap(equations, draws, seed, weights)
    words, beta, rows = null_of(equations, function, value, wald=True)
    alternative, q = check_alternative(alternative, len(rows)), len(rows)
    moments = bootstrap.moments(bootstrap.terms(beta, rows))
    if q >= bootstrap.count or Bread(moments.variances[0]).is_singular:
        raise CovarianceError(
            f"{bootstrap.count} units are too few to test {function.words} together. Test fewer."
        )
    statistics = moments.statistics()
    observed = float(statistics[0]) / bootstrap.factor() ** (0.5 if q == 1 else 1)
    facts = [("Null", words), *alternative_facts(alternative), *bootstrap.facts()]
    title = "Wild bootstrap-t test" if equations.is_linear else "Wild score bootstrap test"
    share = bootstrap.pvalue(statistics, alternative)
    return BootstrapTest(title, observed, q, facts=facts, alternative=alternative, share=share)
