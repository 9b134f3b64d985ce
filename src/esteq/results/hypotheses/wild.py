"""The wild cluster bootstrap-t with the null imposed (Cameron, Gelbach and Miller, 2008), for any ψ.

At the restricted estimates, cluster g has the score s and the bread A_g. A draw multiplies each score by its
weight v, and takes one Newton step, δ = A⁻¹Σvs. That leaves each cluster the score vs − A_g δ, from which the
draw's standard error is made. With every weight 1, the same recipe gives the observed statistic. For least squares
this is the bootstrap of the restricted residuals exactly; otherwise it is the score bootstrap of Kline and Santos
(2012). Nothing is fitted again: as in Roodman et al. (2019), all the draws are one matrix product.
"""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from esteq._types import Array
from esteq.cov.cluster import clusters
from esteq.cov.options import one_of, whole
from esteq.cov.resampling import Resampling
from esteq.cov.wild import WEIGHTS, patterns, wild_weights
from esteq.data.groups import Groups, Totals, compact
from esteq.effects.profile import Profiled
from esteq.effects.wild import steps_of_effects
from esteq.errors import CovarianceError, IdentificationError, InputError
from esteq.influence.root import require_unchanged
from esteq.limits import require_memory
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import scale_rows
from esteq.linalg.tolerances import ROUNDING
from esteq.results.hypotheses.distributions import TWO_SIDED, check_alternative, toward
from esteq.results.hypotheses.inversion import Untestable
from esteq.results.hypotheses.nulls import Function, nulls_of, require_testable, under_null
from esteq.results.hypotheses.restricted import Restricted, apart, point_at
from esteq.results.hypotheses.test import BootstrapTest, Test
from esteq.results.hypotheses.wald import alternative_facts, null_values
from esteq.system.system import Block

if TYPE_CHECKING:
    from esteq.results.fit import Fit

_TIED = 1e-10  # relative; statistics this close differ by rounding alone
_FEW_PATTERNS = 2**7  # with no more, p-values are too coarse for a test at 5%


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


class WildBootstrap:
    """A fit's units, and one set of draws for them."""

    def __init__(self, fit: Fit, draws: int, seed: Any, weights: str) -> None:
        self._root, self._influence, data = fit._root, fit._influence, fit._root.system.data
        self._draws, self._kind = whole(draws, "draws", 1), one_of(weights, "kind of weights", WEIGHTS)
        if isinstance(seed, np.random.Generator):
            seed = int(seed.integers(2**32))
        self._seed = secrets.randbits(32) if seed is None else whole(seed, "seed", 0)
        data.require_all_rows("The wild bootstrap", "it draws a weight for each unit")
        require_unchanged(self._root)
        self._groups, self._copies, self._noun = self._units(fit)
        self.count = self._groups.size if self._copies is None else int(self._copies.sum())
        self.is_enumerated = patterns(self._kind, self.count) <= self._draws
        self.draws = int(min(self._draws, patterns(self._kind, self.count)))

    def _units(self, fit: Fit) -> tuple[Groups, Array | None, str]:
        """The clusters or rows, how many independent copies each stands for, and their name."""
        data, declared = self._influence.data, fit._declared
        if declared is None:
            self._influence.require_independent(lambda: None)
            rows = compact(np.arange(data.rows.n), data.kept)
            return (
                rows,
                None if data.freq is None else data.freq[rows.first_rows(data.kept)].astype(int),
                "row",
            )
        columns = declared._role("cluster", data)
        if len(columns) != 1 or (isinstance(declared, Resampling) and not declared.draws_independently):
            raise CovarianceError(
                f"The wild bootstrap needs independent rows or one dimension of clusters, and this fit has "
                f"{'several' if len(columns) > 1 else repr(declared)}. Name one, as in "
                "fit.with_cov(cluster=labels).wild_test(...)."
            )
        return clusters(columns[0], data), None, "cluster"

    def terms(self, beta: Array, rows: Array) -> Terms:
        """Those of the contrasts `rows @ beta`, at restricted estimates."""
        root, groups = self._root, self._groups
        has_one_bread = root.system.route.linear
        point = (
            replace(root, system=apart(root.system)) if has_one_bread else point_at(root.system, beta, root)
        )
        combinations, k = rows @ point.basis @ point.inverse, point.k
        require_memory(4 * self.count * k * len(rows), "Holding the scores that the wild bootstrap combines")
        # Rows without Jacobians of their own give nothing back, so each draw has the restricted scores' variance.
        has_slopes = point.system.route.has_factors and not point.smoothed

        def sums(block: Block, codes: Array) -> Totals:
            columns = [block.scores]
            if has_slopes:
                left, right, _ = block.factors
                columns += [
                    np.einsum("ri,rij->ij", left @ -combination, right) for combination in combinations
                ]
            return Totals(codes, scale_rows(np.hstack(columns), block.freq), groups.size)

        totals = point.system.reduce(beta, sums, groups.codes).result()
        scores, *parts = np.hsplit(totals, totals.shape[1] // k)
        steps = np.broadcast_to(scores @ point.inverse.T, (len(rows), *scores.shape))
        terms = Terms(combinations @ scores.T, steps, np.array(parts) if parts else np.zeros(steps.shape))
        if isinstance(route := point.system.route, Profiled):
            left, nested = point.system.left, cast(Any, self._influence.scores).nested([groups])
            more = steps_of_effects(
                cast(Any, route.at(beta)),
                combinations if left is None else combinations @ left,
                groups,
                nested,
            )
            terms = Terms(terms.shares, *map(np.dstack, zip(terms[1:], more, strict=True)))
        if (copies := self._copies) is None:
            return terms
        return Terms(*(np.repeat((part.T / copies[:, None]).T, copies, axis=1) for part in terms))

    def factor(self, label: str) -> float:
        """The small-sample factor of a covariance, if that is all that sets it apart from the plain one."""
        n, scores = self._influence.data.nobs, self._influence.scores
        if label == "HC1":
            return n / (n - scores.k)
        of_clusters = self.count / (self.count - 1) if label in ("CR1", "CR1S") else 1
        if label != "CR1S":
            return of_clusters
        k = (
            scores.counted([self._groups]) if hasattr(scores, "counted") else scores.k
        )  # less any nested effects
        return of_clusters * (n - 1) / (n - k)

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

    def facts(self) -> list[tuple[str, str]]:
        draws = (
            f"all {self.draws:,} patterns"
            if self.is_enumerated
            else f"{self.draws:,} draws, seed {self._seed}"
        )
        facts = [("Bootstrap", f"{self._kind.capitalize()} weights on {self.count:,} {self._noun}s, {draws}")]
        if self._kind == "rademacher" and patterns(self._kind, self.count) <= _FEW_PATTERNS:
            least = f"no two-sided p-value is under {2 / 2**self.count:.3g}; weights='webb' gives finer ones"
            facts.append(("Note", least))
        return facts


def _restricted(fit: Fit, function: Function, value: Any) -> tuple[Array, Array, Array, Array]:
    """The null values, the restricted estimates, the restrictions' gradients there, and the sign of their scale."""
    if (named := function.named) is not None:
        rows, null = np.eye(len(fit._point))[named], null_values(0 if value is None else value, len(named))
        require_testable(fit, rows, function.words, wald=True)
        return null, Restricted.holding(fit, named, null), rows, np.ones(1)
    nulls = nulls_of(fit, function, wald=True)
    null = null_values(nulls.scale.null * ("=" not in function.words) if value is None else value, 1)
    if not np.isfinite(z := nulls.position(null[0])):
        raise InputError(
            f"The null hypothesis asks for {null[0]:g}, a value that {function.words} cannot take."
        )
    try:
        beta, rows = nulls.reached(z)
    except Untestable as error:
        raise IdentificationError(
            f"No estimates were found at which {function.words} is {null[0]:g}, so the test does not apply. Use wald."
        ) from error
    return null, beta, rows, nulls.direction(z)


def wild_test(fit: Fit, what: Any, value: Any, draws: int, seed: Any, weights: str, alternative: str) -> Test:
    fit, function = under_null(fit, what)
    bootstrap = WildBootstrap(fit, draws, seed, weights)
    null, beta, rows, direction = _restricted(fit, function, value)
    alternative, q = check_alternative(alternative, len(rows)), len(rows)
    moments = bootstrap.moments(bootstrap.terms(beta, direction * rows))
    if q >= bootstrap.count or Bread(moments.variances[0]).is_singular:
        raise CovarianceError(
            f"{bootstrap.count} units are too few to test {function.words} together. Test fewer."
        )
    statistics = moments.statistics()
    observed = float(statistics[0]) / bootstrap.factor(fit._variance.label) ** (0.5 if q == 1 else 1)
    words = function.words
    if null.any() or function.named or "=" not in words:
        words += " = " + ", ".join(f"{number:g}" for number in (null if np.ptp(null) else null[:1]))
    facts = [("Null", words), *alternative_facts(alternative), *bootstrap.facts()]
    title = "Wild bootstrap-t test" if fit._root.system.route.linear else "Wild score bootstrap test"
    share = bootstrap.pvalue(statistics, alternative)
    return BootstrapTest(title, observed, q, facts=facts, alternative=alternative, share=share)
