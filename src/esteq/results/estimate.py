"""Estimates with their covariance, and all that follows from those two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.variance import quadratic
from esteq.data.arrays import read_only
from esteq.errors import CovarianceError
from esteq.limits import require_memory
from esteq.results import selection
from esteq.results.derived import delta, resampled
from esteq.results.derived.arithmetic import Arithmetic
from esteq.results.derived.linearised import Linearised
from esteq.results.display import plots
from esteq.results.display.coefficients import coefficient_sheet, notes_on_few_units
from esteq.results.display.sheet import MOST_ROWS, Displayed, Sheet
from esteq.results.hypotheses.distributions import TWO_SIDED, critical, opened, two_sided, two_sided_alpha
from esteq.results.hypotheses.multiplicity import adjusted_pvalues, pointwise_alpha
from esteq.results.hypotheses.test import Test
from esteq.results.hypotheses.wald import wald
from esteq.results.scales.scale import Scale

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def _only_of_a_fit(method: str) -> Any:
    """Stands for a method of `Fit`, to say where it is. `hasattr` remains false."""

    def refuse(estimate: Estimate) -> None:
        raise AttributeError(
            f"{method} needs the estimating equations, so only a fit or a stack has it. Call it on the fit, with a "
            f"name or a function of the parameters, as in fit.{method}(lambda b: np.exp(b[1]))."
        )

    return property(refuse, doc="Only a fit has this method.")


class Estimate(Linearised, Arithmetic, Displayed, kind="Estimate"):
    """Some estimates and their covariance. Immutable; made by a fit, `transform` or `[...]`.

    Attributes
    ----------
    params : ndarray of shape (m,)
        The estimates. NaN for one that depends on a nuisance parameter that the data do not determine.

    Examples
    --------
    >>> import esteq
    >>> fit = esteq.fit(lambda y, t: y - t["mean"], [1, 2, 4, 7], init={"mean": 0})
    >>> fit["mean"].conf_int().round(3)
    array([[1.255, 5.745]])
    """

    __iter__ = None
    confidence_set: Any = _only_of_a_fit("confidence_set")
    wild_test: Any = _only_of_a_fit("wild_test")
    # Each is set by its module in `kinds`, which is built on this class.
    _from_cov: ClassVar[Callable[..., Estimate]]
    _from_influence: ClassVar[Callable[..., Estimate]]
    _minimum_distance: ClassVar[Callable[..., Estimate]]

    def __init__(self) -> None:
        raise TypeError("An Estimate comes from a fit, its transform(f) or [name], or Estimate.from_cov.")

    @staticmethod
    @checks_keywords
    def from_cov(
        params: Any, cov: Any, *, names: Sequence[str] | None = None, df: float | None = None
    ) -> Estimate:
        """Estimates that are known by their covariance alone, as from a paper or another library.

        Parameters
        ----------
        params : number, array, Series or dict
        cov : matrix, or a variance for one estimate
            A labelled frame is matched to the estimates by name.
        names : sequence of str, optional
        df : float, optional
            The degrees of freedom of the reference t distribution. By default it is the normal.

        Examples
        --------
        >>> import esteq
        >>> paper = esteq.Estimate.from_cov({"a": 2.0, "b": 4.0}, [[0.04, 0.01], [0.01, 0.16]])
        >>> (paper["a"] / paper["b"]).se.round(4)
        array([0.0661])
        """
        return Estimate._from_cov(params, cov, names, df)

    @staticmethod
    @checks_keywords
    def from_influence(
        params: Any,
        influence: Any,
        *,
        names: Sequence[str] | None = None,
        cluster: Any = None,
        cov: str | Covariance | None = None,
        withhold: bool = True,
    ) -> Estimate:
        """Estimates from their influence values. They take any plain sandwich, and can join a `stack`.

        Parameters
        ----------
        params : number, array, Series or dict
        influence : array or frame of shape (n, p), or a vector for one estimate
            Scaled as `Fit.influence` is: the error of the estimates is about the mean of the rows. A frame's
            columns are matched to the estimates by name, and a pandas index labels the rows.
        names : sequence of str, optional
        cluster, cov, withhold
            As for `fit`, but for the covariances that need leverage or refits.

        Examples
        --------
        >>> import numpy as np, esteq
        >>> y = np.array([1, 2, 4, 7])
        >>> esteq.Estimate.from_influence(y.mean(), y - y.mean()).se.round(4)
        array([1.1456])
        """
        return Estimate._from_influence(params, influence, names, cluster, cov, withhold)

    @classmethod
    def _derived_type(cls) -> type[Estimate]:
        return Estimate

    @cached_property
    def _working_se(self) -> Array:
        squares = quadratic(self._contrast, self._variance.matrix)
        se = np.sqrt(np.maximum(squares if self._noise is None else squares + self._noise, 0))
        se[self._unknown] = np.nan
        return se

    @cached_property
    def se(self) -> Array:
        """The standard errors. Zero for a fixed parameter; NaN for one that the covariance cannot reach."""
        return read_only(
            self._working_se if self._scale is None else abs(self._scale.slope) * self._working_se
        )

    @cached_property
    def cov(self) -> Array:
        """The covariance matrix of the estimates."""
        m, slope = len(self.params), self._working.slope
        require_memory(m * m, f"The covariance of {m:,} estimates", "Use .se, or select some with [...].")
        derivative = slope[:, None] * self._contrast
        cov = derivative @ self._variance.matrix @ derivative.T
        cov = (cov + cov.T) / 2
        if self._noise is not None:
            cov[np.diag_indices(m)] += slope**2 * self._noise
        cov[self._unknown] = cov[:, self._unknown] = np.nan
        return read_only(cov)

    @cached_property
    def df(self) -> Array:
        """The degrees of freedom of each estimate's t distribution; infinite for the normal."""
        return read_only(self._variance.dfs(self._contrast))

    @cached_property
    def null(self) -> Array:
        """The value that each estimate is tested against: 0, unless it cannot be 0, as a ratio cannot."""
        return read_only(self._working.null)

    @cached_property
    def statistic(self) -> Array:
        """Each estimate's distance from `null`, in standard errors on its working scale: z or t."""
        distance = self.params if self._scale is None else self._scale.from_null
        with np.errstate(divide="ignore", invalid="ignore"):
            return read_only(np.where(self._fixed, np.nan, distance / self._working_se))

    @cached_property
    def pvalues(self) -> Array:
        """Two-sided p-values against `null`. NaN for a fixed parameter."""
        return read_only(two_sided(self.statistic, self.df))

    @checks_keywords
    def conf_int(
        self,
        level: float = 0.95,
        simultaneous: bool = False,
        *,
        method: str = "wald",
        alternative: str = TWO_SIDED,
    ) -> Array:
        """Confidence intervals, as an (m, 2) array of lower and upper limits.

        Each is symmetric on its estimate's working scale. With `simultaneous`, they are sup-t intervals,
        which cover all m targets at once with probability `level`. Their critical value is simulated
        from a fixed seed. `alternative="greater"` gives lower limits alone, and "less" upper ones; the other
        end is then that of the estimate's range.

        Under a `Bootstrap`, `method` may instead be "percentile", the quantiles of the replicates, or
        "bootstrap-t", which takes its critical values from the replicates' own t statistics.
        """
        alpha = two_sided_alpha(level, alternative)
        if method != "wald":
            return opened(resampled.limits(self, method, alpha, simultaneous), alternative, self._scale)
        if simultaneous:
            alpha = pointwise_alpha(self, level, alternative)
        reach = critical(alpha, self.df) * self._working_se
        reach[self._fixed] = 0
        if self._scale is None:
            return opened(np.array([self.params - reach, self.params + reach]).T, alternative, None)
        return opened(self._scale.limits(reach), alternative, self._scale)

    @checks_keywords
    def adjusted_pvalues(self, method: str = "romano-wolf", *, alternative: str = TWO_SIDED) -> Array:
        """P-values against `null` that bound the chance of any false rejection among these estimates.

        Parameters
        ----------
        method : {"romano-wolf", "holm", "benjamini-hochberg"}
            The last bounds the share of rejections that are false instead. Romano and Wolf's uses the estimates'
            correlations, so it is never larger than Holm's; it is simulated from a fixed seed. An estimate without
            a test is NaN, and not counted.
        alternative : {"two-sided", "less", "greater"}

        Examples
        --------
        >>> import esteq
        >>> both = esteq.Estimate.from_cov([2.1, 1.9], [[1, 0.9], [0.9, 1]])
        >>> both.adjusted_pvalues().round(2), both.adjusted_pvalues("holm").round(2)
        (array([0.05, 0.06]), array([0.07, 0.07]))
        """
        return adjusted_pvalues(self, method, alternative)

    @property
    def replicates(self) -> Array | None:
        """These estimates in each resample of a bootstrap, NaN where one failed; else None."""
        replicates = resampled.replicates(self)
        return None if replicates is None else read_only(replicates)

    @checks_keywords
    def transform(
        self, f: Callable[[Any], Any], *, names: Sequence[str] | None = None, scale: str | None = None
    ) -> Estimate:
        r"""A function of the parameters, with the delta method's covariance $J V J^\top$.

        Parameters
        ----------
        f : callable
            Gets the parameters in the structure of `init`; a vector also answers to `b["name"]`.
            Returns a number, an array or a dict of those.
        names : sequence of str, optional
            A name for each value.
        scale : {"log", "logit", "cloglog", "identity"}, optional
            The working scale, on which limits and tests are found. By default, a value that ends in an
            inverse link, such as `100 * (np.exp(b[1]) - 1)`, has the scale inside that link.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0)
        >>> fit.transform(np.log).se.round(4)
        array([0.3273])
        >>> fit.transform(lambda mean: 1 / mean, scale="log").conf_int().round(3)
        array([[0.15 , 0.543]])
        """
        return delta.transform(self, f, names, scale)

    @checks_keywords
    def minimum_distance(
        self,
        f: Callable[[Any], Any],
        init: Any,
        *,
        names: Sequence[str] | None = None,
        weight: Any = "efficient",
    ) -> Estimate:
        r"""The parameters θ at which `f(θ)` is nearest to these estimates b, in $(b - f)^\top W (b - f)$.

        The result has `j_test()`, the test that `f` fits.

        Parameters
        ----------
        f : callable
            Gets θ in the structure of `init`. Returns a value for each estimate: in order, or in a dict by name.
        init, names
            As for `fit`.
        weight : {"efficient", "diagonal", "identity"} or matrix
            W is by default the inverse of the estimates' covariance. "diagonal" is safer for many estimates from
            few observations. The errors and the test are valid with any.

        Examples
        --------
        >>> import esteq
        >>> studies = esteq.Estimate.from_cov([1.0, 2.0], [[0.25, 0], [0, 1]])
        >>> common = studies.minimum_distance(lambda mean: [mean, mean], init=0)
        >>> common.params.round(3), common.se.round(3), round(common.j_test().statistic, 3)
        (array([1.2]), array([0.447]), 0.8)
        """
        return Estimate._minimum_distance(self, f, init, names, weight)

    def exp(self) -> Estimate:
        """The exponential of each estimate, under its own name: odds, rate or hazard ratios.

        The limits are the exponentials of these estimates' limits, and the p-values test a ratio of 1.

        Examples
        --------
        >>> import esteq
        >>> data = {"y": [1, 0, 0, 0, 1, 1, 1, 0], "x": [0, 0, 0, 0, 1, 1, 1, 1]}
        >>> ratio = esteq.glm("y ~ x", data, family="binomial", cov="HC0").exp()["x"]
        >>> ratio.params.round(2), ratio.conf_int().round(2), ratio.pvalues.round(3)
        (array([9.]), array([[  0.37, 220.93]]), array([0.178]))
        """
        named = {"_labels": self.names, "_layout": self._layout, "_title": f"Exponentials. {self._title}"}
        if self._scale is not None:
            return self.transform(np.exp)._replace(**named)
        # The working values are these estimates, so even a ratio that overflows keeps its test.
        with np.errstate(over="ignore"):
            ratios = self._with(np.exp(self._point), _scale=Scale.of("log", self._point), **named)
        recipe = resampled.Recipe.of_places(slice(None), self)
        return resampled.with_recipe(ratios, recipe and recipe._replace(function=np.exp))

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Estimate:
        """The same estimates under another covariance of the fit that they come from. See `Fit.with_cov`.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0)
        >>> fit.transform(np.log).with_cov("HC1").se.round(4)
        array([0.378])
        """
        if self._origin is None:
            raise CovarianceError(
                "This estimate is known only by its covariance, as is a pooled or unpickled one, so it can have no "
                "other. Call with_cov on the fit, and derive it from that."
            )
        self._require_no_later_design(cov)
        return self._following(self._origin.with_cov(cov, cluster=cluster, withhold=withhold))

    @checks_keywords
    def wald(self, restrictions: Any = None, value: Any = None, *, alternative: str = TWO_SIDED) -> Test:
        r"""Test $g(\beta)$ = `value` by $W = d^\top (J V J^\top)^{-1} d$, where d is the gap.

        W is χ² where the covariance's reference is normal. Otherwise W/q is referred to F, with the
        covariance's degrees of freedom (for CR2, the HTZ test). Redundant restrictions are dropped.
        Each gap is taken on the working scale that `transform` would give g.

        Parameters
        ----------
        restrictions
            A name, a key of `init` or a formula's term; an equation such as `"a = 2 * b"`; a list of
            those; a mask; a matrix with a column for each parameter; a dict of weights by name; or a
            function, as for `transform`. By default, every free parameter.
        value : float or array, optional
            What the restrictions equal under the null hypothesis. By default 0, or 1 for a ratio: `null`.
        alternative : {"two-sided", "less", "greater"}
            For one restriction, the side of `value` on which it may lie. Of an equation, "greater" is left > right.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, t: y - t["mean"], [1, 2, 4, 7], init={"mean": 0})
        >>> round(fit.wald("mean = 1").pvalue, 4)
        0.0291
        """
        return wald(self, restrictions, value, alternative)

    @checks_keywords
    def plot(
        self,
        x: Any = None,
        *,
        ax: Axes | None = None,
        level: float = 0.95,
        simultaneous: bool = True,
        label: str | None = None,
    ) -> Axes:
        """Plot the estimates with their intervals on `ax`, or on new axes, and return the axes.

        Given `x`, a value for each estimate, plot them as a curve with its band, which `label` names.
        `x` may instead be a name, term or pattern, which plots those estimates: against their levels if
        those are numbers, as in an event study.
        """
        return plots.draw(self, x, ax, level, simultaneous, label)

    def _places(self, key: Any) -> list[int]:
        if isinstance(key, str) and key not in self:
            # A stack's "crude.x" is also "crude[x]" in its structure.
            for part in self._layout.parts:
                labels = [f"{part.key}[{label}]" if part.path else label for label in part.labels or ()]
                if key in labels:
                    return [part.start + labels.index(key)]
        by_position = isinstance(key, slice | int | np.integer)  # which spares making many names
        return selection.places(key, self._layout, () if by_position else self.names)

    def __getitem__(self, key: Any) -> Estimate:
        """Some of the estimates, by name, key of `init`, term, position, slice or mask, or a list of those."""
        places = self._places(key)
        return self._taken(places, selection.sublayout(key, self._layout, len(places)))

    def __contains__(self, name: object) -> bool:
        return selection.is_known(name, self._layout, self.names)

    def __float__(self) -> float:
        if len(self.params) != 1:
            raise TypeError(f"There are {len(self.params)} estimates. Select one with [...] first.")
        return float(self.params[0])

    @checks_keywords
    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A pandas frame by name: estimate, se, statistic, df, pvalue, lower, upper, and null unless all are 0."""
        import pandas as pd

        lower, upper = self.conf_int(level).T
        columns = {"estimate": self.params, "se": self.se, "statistic": self.statistic, "df": self.df}
        columns |= {"pvalue": self.pvalues, "lower": lower, "upper": upper}
        if self.null.any():
            columns["null"] = self.null
        # Predictions have the labels of their rows, by which they can be put back into a frame.
        return pd.DataFrame(columns, self._labels if isinstance(self._labels, pd.Index) else list(self.names))

    @checks_keywords
    def summary(self, level: float = 0.95) -> Sheet:
        """The display, with every row however many there are, and intervals at this level."""
        return coefficient_sheet(self, level, None)

    def _covariance_fact(self) -> tuple[str, str]:
        if isinstance(self._errors, str):
            return "Covariance", f"withheld. {self._errors}"
        label, description = self._errors.label, self._errors.description
        return "Covariance", description if description.startswith(label) else f"{label}: {description}"

    def _facts(self) -> list[tuple[str, str]]:
        """The labelled lines under the table."""
        return [self._covariance_fact()]

    def _variance_notes(self) -> list[str]:
        if isinstance(self._errors, str):
            return self._why_undetermined
        contrast = np.where(self._undetermined.any(axis=1, keepdims=True), 0, self._contrast)
        return [
            *self._errors.remarks(contrast, self.names),
            *self._why_undetermined,
            *notes_on_few_units(self),
        ]

    def _plain(self) -> dict[str, Any]:
        twin = self._of(**vars(self))  # so that pickling leaves no trace
        return super()._plain() | {"few units": notes_on_few_units(twin)}

    def _sheet(self) -> Sheet:
        return coefficient_sheet(self, 0.95, MOST_ROWS)
