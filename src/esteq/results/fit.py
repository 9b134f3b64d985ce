"""The result of solving estimating equations."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

from esteq._keywords import checks_keywords
from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.base import Covariance, Variance
from esteq.cov.by_name import with_named_columns
from esteq.cov.choose import DEFAULT, NAMED, choose, estimate
from esteq.data.arrays import read_only
from esteq.data.params import Layout
from esteq.effects.result import effects_of
from esteq.errors import InputError
from esteq.influence.base import Influence
from esteq.influence.root import influence_of
from esteq.results import sandwich_parts
from esteq.results.calls import Call
from esteq.results.cross_check.compare import Comparison, compare
from esteq.results.derived.drift import Drift
from esteq.results.display import plots
from esteq.results.edited import up_to_date
from esteq.results.estimate import Estimate
from esteq.results.hypotheses.confidence_sets import confidence_set
from esteq.results.hypotheses.distributions import TWO_SIDED
from esteq.results.hypotheses.nested import likelihood_ratio, score_test
from esteq.results.hypotheses.test import Test
from esteq.results.hypotheses.wild import wild_test
from esteq.results.tables import statistics
from esteq.solve.root import Root
from esteq.system.dependence.order import require_lined_up

if TYPE_CHECKING:
    from matplotlib.axes import Axes

R = TypeVar("R")

KEPT_IN_PICKLES = ("nobs", "route", "route_reason")
_SMOOTHED = "psi jumps in the parameters, so the bread was smoothed: it is a secant, not a derivative."


@dataclass(frozen=True)
class Likelihood:
    """The statement that ψ is the score of a likelihood, and the maximum of its logarithm."""

    loglik: float


def _settled(covariance: Covariance, root: Root) -> Covariance:
    """With absorbed effects the default is HC1, since HC0 is too small when their groups are short."""
    return NAMED["HC1"] if covariance is DEFAULT and effects_of(root) else covariance


def _errors_of(
    covariance: Covariance, influence: Influence, withhold: bool, declared: Covariance | None = None
) -> Variance | str:
    """The variance, or the reason why there is none."""
    return influence.withheld or estimate(covariance, influence, withhold, declared)


class Fit(Estimate, kind="Fit"):
    r"""A root of $\sum_i \psi_i(\beta) = 0$, with covariance $A^{-1} B A^{-\top} / n$.

    A fit is an `Estimate` that also holds ψ and refers to its data, so that the covariance can be
    changed without fitting again.

    Examples
    --------
    >>> import esteq
    >>> fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0)
    >>> fit.params.round(4), fit.bread.round(4), fit.meat.round(4), fit.se.round(4)
    (array([3.5]), array([[1.]]), array([[5.25]]), array([1.1456]))
    """

    _root: Root
    _covariance: Covariance
    _declared: Covariance | None  # the last one that declared dependence between the rows
    _model: Covariance | None  # the one that "model" stands for
    _objective: Likelihood | None
    _call: Call | None = None
    _foreign: Any = None  # another library's model, if the estimates are that one's

    def __init__(
        self,
        root: Root,
        layout: Layout,
        covariance: Covariance,
        model: Covariance | None = None,
        *,
        title: str = "M-estimation",
        notes: Sequence[str] = (),
        objective: Likelihood | None = None,
        withhold: bool = True,
    ) -> None:
        covariance = _settled(covariance, root)
        self.__dict__.update(
            _point=read_only(root.params),
            _errors=_errors_of(covariance, influence_of(root), withhold),
            _contrast=root.basis,
            _root=root if root.sealed else root.seal(),
            _layout=layout,
            _labels=root.names,
            _covariance=covariance,
            _declared=covariance if covariance.declares_dependence else None,
            _model=model,
            _objective=objective,
            _title=title,
            _notes=tuple(notes),
        )
        if absorbed := effects_of(root):
            self._notes += tuple(absorbed.notes())
        if root.undetermined:
            self._drift = Drift.of(root.undetermined, root.params, root.basis, root.direction_errors())
        self.params = read_only(root.estimates) if root.undetermined else self._point

    @property
    def _origin(self) -> Self:
        return self

    @cached_property
    def _influence(self) -> Influence:
        return influence_of(self._root)

    @property
    def nobs(self) -> int:
        """The number of observations: a row of weight zero counts for none, and one with `freq` for many."""
        return self._root.nobs

    @property
    def _residual_df(self) -> int:
        return self.nobs - (self._influence.scores.k if effects_of(self._root) else self._contrast.shape[1])

    @property
    def route(self) -> str:
        """How ψ was differentiated: "factored", "general", "autograd" or "numeric"."""
        route = self._root.system.route
        return route.underlying.name if effects_of(self._root) else route.name  # type: ignore[attr-defined]

    @property
    def effects(self) -> dict[Any, Any]:
        """Each key's absorbed `Effects`, as a pandas Series by label. A separated level's is infinite.

        Where levels are redundant, the largest factor has the constant, and the first level of another is zero.
        """
        if (absorbed := effects_of(self._root)) is None:
            raise Unavailable(
                "This fit has no absorbed effects. Put esteq.Effects in init, or | in a formula."
            )
        return absorbed.by_label

    @property
    def route_reason(self) -> str | None:
        """What in ψ cost it the factored route, with the line; None on that route."""
        return self._root.system.route.reason

    @property
    def passes(self) -> int | None:
        """How often Dask data have been read so far, by the fit and by later requests; None in memory."""
        return self._root.system.data.passes

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood of a fit by `mle`."""
        if self._objective is None:
            raise Unavailable("This fit has no log-likelihood. Use esteq.mle for one that has.")
        return self._objective.loglik

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Self:
        """The same estimates with another covariance, chosen as in `fit`. Nothing is fitted again.

        Parameters
        ----------
        cov, cluster
            A kind such as "CR2", a bootstrap or a jackknife that names no clusters keeps this fit's.
        withhold : bool
            False gives the textbook number even where an error is not valid, as for a parameter that rests
            on one cluster, and marks it in the display. Given alone, it keeps this fit's covariance.
        """
        cov, cluster = up_to_date(self._inputs, cov, cluster)
        if self._call is not None:
            cov, cluster = with_named_columns(self._call.arguments, {"cov": cov, "cluster": cluster}).values()
        if cov is None and cluster is None and not withhold:
            covariance, call = self._covariance, self._call
        else:
            covariance, call = self._chosen(cov, cluster), self._call and self._call.with_cov(cov, cluster)
            require_lined_up(self._root.system, self._root.params, covariance.columns)
        root, drift = self._root, self._drift
        return self._under(covariance)._replace(
            _errors=_errors_of(covariance, self._influence, withhold, self._declared),
            _call=call,
            # A stored fit's errors were in the directions that it was stored with.
            _contrast=root.basis,
            _drift=drift and replace(drift, spread=root.direction_errors()),
        )

    def _under(self, covariance: Covariance) -> Self:
        """This fit with another covariance, whose errors are not yet computed."""
        declared = covariance if covariance.declares_dependence else self._declared
        return self._replace(_covariance=covariance, _declared=declared)

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        covariance = _settled(choose(cov, cluster, self._model, self._declared), self._root)
        return covariance if self._foreign is None else self._foreign.resolve(covariance)

    def compare(self, /, *columns: Any, **named: Any) -> Comparison:
        """Standard errors side by side, with their ratios and tests of the model-based ones.

        Parameters
        ----------
        *columns, **named
            Covariances, as for `cov=`, or errors from elsewhere: a result of statsmodels or a like
            library, a vector of errors, or a covariance matrix. A keyword heads its column. Unless a
            covariance is given, those that apply are picked: the model's, HC0, HC3 and the fit's own.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0)
        >>> fit.compare("HC0", "HC1", theirs=[1.2]).ratio.round(3)
        array([[1.   , 1.155, 1.047]])
        """
        return compare(self, columns, named)

    @checks_keywords
    def score_test(self, names: Any = None, value: Any = None, *, alternative: str = TWO_SIDED) -> Test:
        r"""The generalised score test that some parameters equal `value` (zero by default).

        The other parameters are estimated again under the null hypothesis, by the equations that `fixed=`
        would keep. There, with $U = \sum \psi_2 - A_{21} A_{11}^{-1} \sum \psi_1$, the statistic is
        $U^\top \mathrm{Var}(U)^{-1} U$ under this fit's covariance; "information" gives Rao's test.

        Parameters
        ----------
        names
            A name, key of `init` or term, a list of those, or a dict of null values by name; or equations
            or a function, as for `wald`. By default, the parameters that this fit holds fixed.
        value : float or array, optional
        alternative : {"two-sided", "less", "greater"}
            For one parameter, the side of `value` on which it may lie.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, t: y - t["mean"], [1, 2, 4, 7], init={"mean": 0})
        >>> round(fit.score_test("mean").statistic, 4)
        2.8
        """
        return score_test(self, names, value, alternative)

    @checks_keywords
    def wild_test(
        self,
        name: Any,
        value: Any = None,
        draws: int = 9999,
        seed: Any = None,
        *,
        weights: str = "rademacher",
        alternative: str = TWO_SIDED,
    ) -> Test:
        """The wild cluster bootstrap-t test with the null imposed; for a nonlinear ψ, its score form.

        It draws a weight for each of the fit's clusters, or else for each row, and fits nothing again.

        Parameters
        ----------
        name
            A parameter; several, or a term, to test together; equations such as `"a = 2 * b"`; or a function
            of the parameters.
        value : float or array, optional
            By default 0, or 1 for a function that cannot be 0, such as an odds ratio.
        draws : int
            If there are no more patterns of weights than this, each is used once, and no seed is needed.
        seed : int or numpy.random.Generator, optional
            By default one is drawn, and shown in the display.
        weights : {"rademacher", "webb"}
            Signs, or Webb's six values, which give finer p-values with under ten clusters.
        alternative : {"two-sided", "less", "greater"}

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, t: y - t["mean"], [1, 2, 4, 7, -3, 9, 5, 6], init={"mean": 0})
        >>> fit.wild_test("mean").pvalue
        0.0390625
        """
        return wild_test(self, name, value, draws, seed, weights, alternative)

    @checks_keywords
    def confidence_set(
        self,
        name: Any,
        level: float = 0.95,
        test: str = "score",
        *,
        draws: int = 9999,
        seed: Any = 0,
        weights: str = "rademacher",
    ) -> Array:
        """The values that a test does not reject, as an (m, 2) array of intervals in order.

        The set may be unbounded, in several pieces, or empty. The score test gives Fieller's set for a ratio,
        and Anderson and Rubin's for instruments.

        Parameters
        ----------
        name
            A parameter, an expression such as `"a / b"`, or a function of the parameters that has one value.
        level : float
        test : {"score", "wild", "likelihood"}
            `score_test` under this fit's covariance, `wild_test`, or the profile likelihood ratio.
        draws, seed, weights
            Those of `wild_test`.

        Examples
        --------
        >>> import esteq
        >>> y, x = [4, 6, 5, 7, 3, 6, 5, 4], [1, -1, 2, 0, -2, 1, 3, -1]
        >>> esteq.fit(lambda y, x, ratio: y - ratio * x, y, x, init=1).confidence_set(0).round(2)
        array([[ -inf, -4.03],
               [ 2.72,   inf]])
        """
        return confidence_set(self, name, level, test, draws, seed, weights)

    def lr_test(self, other: Fit) -> Test:
        """The likelihood-ratio test between this fit and another by `mle`, one nested in the other."""
        return likelihood_ratio(self, other)

    def plot_residuals(self, ax: Axes | None = None) -> Axes:
        """Plot a regression's residuals against its fitted values, and return the axes."""
        return plots.residuals(self, ax)

    def plot_influence(self, name: Any = None, *, ax: Axes | None = None) -> Axes:
        """Plot how far each row moves one estimate, or the most that it moves any, and return the axes."""
        return plots.influence(self, name, ax)

    @property
    def replicates(self) -> Array | None:
        """The estimates from each resample of a bootstrap or jackknife, NaN where one failed; else None."""
        replicates = self._variance.replicates
        return None if replicates is None else read_only(replicates[:, : len(self.params)])

    @property
    def _dependent(self) -> bool:
        """Whether the covariance allows for dependence between rows."""
        return self._covariance.declares_dependence

    def _explains(self) -> Any:
        """A summary of the outcome, where that is known, for telling whether two likelihoods compare."""
        return None

    def _under_null(self) -> Fit:
        """The fit whose equations are solved again under a null hypothesis."""
        return self

    def _paired(self) -> Array | None:
        """The combination of ψ's equations that belongs to each parameter, if the model that wrote ψ says."""
        return None

    @cached_property
    def _equations(self) -> Array:
        """The (p, k) matrix that takes the root's working equations back to the user's."""
        return sandwich_parts.own_equations(self._root)

    @cached_property
    def bread(self) -> Array:
        """A, minus the mean Jacobian of ψ. A fixed parameter has the equation `value - beta`."""
        self._require_errors()
        return read_only(sandwich_parts.bread(self))

    @cached_property
    def meat(self) -> Array:
        """B, the variance of ψ under this fit's covariance, factors included: cov = A⁻¹BA⁻ᵀ/n."""
        return read_only(sandwich_parts.meat(self))

    @cached_property
    def scores(self) -> Array:
        """ψ at the estimates, (rows, p): multiplied by `weights`, and for one copy of a row with `freq`."""
        return sandwich_parts.scores(self)

    @cached_property
    def influence(self) -> Array:
        """The influence function A⁻¹ψᵢ, (rows, p). A row moves the estimates by about 1/n of its own."""
        self._require_errors()
        return sandwich_parts.influence(self)

    def _caveats(self) -> tuple[str, ...]:
        return ()

    def _details(self) -> list[tuple[str, str]]:
        """Labelled lines that a model adds to the display, computed when it is shown."""
        return [] if self._objective is None else [("Log-likelihood", f"{self._objective.loglik:,.3f}")]

    def _count(self) -> str:
        data, count = self._root.system.data, f"{self.nobs:,}"
        if data.freq is not None:
            count += f" in {data.size:,} rows"
        if data.weights is not None:
            count += ", weighted"
        unused = data.n - data.size
        if absorbed := effects_of(self._root):
            unused -= absorbed.n_separated + absorbed.n_singletons
        return f"{count}; {unused:,} more of weight zero" if unused else count

    def _facts(self) -> list[tuple[str, str]]:
        facts, route = [("Observations", self._count()), *self._details(), *super()._facts()], self.route
        if absorbed := effects_of(self._root):
            facts[1:1] = absorbed.facts()
        if self._root.smoothed:
            facts.append(("Bread", _SMOOTHED))
        else:
            route += f", with {'finite-difference' if route == 'numeric' else 'exact'} derivatives"
        if self.passes is not None:
            facts.append(("Dask", f"{self.passes} passes over the data so far"))
        return [*facts, ("Route", f"{route}: {self.route_reason}" if self.route_reason else route)]

    def _as_read(self, call: Call) -> Call:
        """The call, with the fit's own copy of any data that the user may have edited since."""
        return call

    def _plain(self) -> dict[str, Any]:
        known = {name: getattr(self, name) for name in KEPT_IN_PICKLES}
        # Without errors there is no meat, and with undetermined parameters the bread would take a pass.
        at_hand = not (isinstance(self._errors, str) or self._drift)
        matrices = {"bread": self.bread, "meat": self.meat} if at_hand else {}
        call = None
        if self._call is not None and not self._root.is_reordered:
            call = self._as_read(self._call).without_unused(self._layout.unpack(self._point.copy())).dumps()
        twin = self._of(**vars(self))  # so that pickling leaves no trace
        shown = {"facts": twin._facts(), "statistics": statistics.to_store(twin)}
        return super()._plain() | known | matrices | shown | {"call": call}


def noting_call(result: R, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> R:
    """The result of `esteq.name(...)`. A fit keeps that call for its pickles, and its data for `stack`."""
    call = Call.of(name, arguments, keywords)
    origin = getattr(result, "_origin", None)
    if isinstance(origin, Estimate) and (origin is result or not origin._inputs):
        named = [(keywords[key], call.keywords[key]) for key in ("y", "X", "data") if key in keywords]
        origin._inputs = (*zip(arguments, call.arguments, strict=True), *named)
    if isinstance(result, Fit):
        result._call = call
        if arguments and callable(arguments[0]) and not is_reviving():
            root, weights = result._root, {key: keywords.get(key) for key in ("weights", "freq")}
            require_lined_up(root.system, root.params, {**weights, **result._covariance.columns})
        if (keys := keywords.get("nuisance")) is not None:
            with suppress(InputError):  # it names none
                result._nuisance = tuple(result._places(keys))
    return result


class Unavailable(InputError, AttributeError):
    """A fit lacks what was asked for. It is an AttributeError so that `hasattr` answers."""
