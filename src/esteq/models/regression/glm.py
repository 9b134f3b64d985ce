"""Generalised linear models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.api.problem import Problem
from esteq.cov.base import Covariance
from esteq.cov.model import Information, ModelBased
from esteq.data.formula.bars import with_effects
from esteq.data.lazy import if_at_hand
from esteq.errors import ConvergenceError
from esteq.influence.root import require_unchanged
from esteq.linalg.matrices import times
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.over_rows import summed
from esteq.models.inputs.sample import Form, Sample
from esteq.models.prediction.result import Regression
from esteq.models.regression.absorbed import estimated, fitted_effect, pose_with_effects
from esteq.models.regression.absorbed_fit import AbsorbedFit
from esteq.models.regression.glm_start import starting_level, starting_theta, starting_values, typical_offset
from esteq.models.regression.outcome import as_proportions, checked_outcome
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.equations.families import Family

_EDGED = {"binomial": ("log", "identity"), "gaussian": ()}  # links that can reach the end of the range
_ON_BOUND = 1e-7  # beside the largest predictor, one this small is zero within the solver's tolerance
_PRECISIONS = "Weights are read as precisions: the variance of a row is divided by its weight."

# With fewer rows than this beyond the parameters, the sandwich of a table of counts is often far too small.
_SPARE_ROWS = 10
_SMALL_TABLE = (
    f"inverse observed information, the default with fewer than {_SPARE_ROWS} more rows than parameters. It "
    "assumes that the counts are not overdispersed"
)


class GLMFit(Regression):
    """The result of `glm`. With `trials`, fitted values, residuals and predictions are proportions."""

    def __init__(self, *arguments: Any, family: Family, **options: Any) -> None:
        super().__init__(*arguments, link=family.link, **options)
        self._family = family

    @property
    def _outcome(self) -> Array:
        return as_proportions(self._sample).y

    @cached_property
    @summed
    def deviance(self) -> float:
        """The residual deviance, weighted, and not divided by the dispersion."""
        with np.errstate(all="ignore"):
            rows = self._family.deviance(self._outcome, self.fitted)
        return as_proportions(self._sample).total(rows)

    @cached_property
    def dispersion(self) -> float:
        """Pearson's χ²/(n − p). "model" assumes it is 1 for binomial, Poisson and negative binomial data."""
        return _dispersion(self._root, self._sample, self._family)

    @property
    def loglik(self) -> float:
        """The log-likelihood of a binomial, Poisson or negative binomial fit without sampling weights."""
        if self._family.has_dispersion or self._sample.weights is not None:
            return super().loglik
        return self._loglik

    @cached_property
    @summed
    def _loglik(self) -> float:
        with np.errstate(all="ignore"):
            trials = self._sample.columns.get("trials", 1)
            return self._total(self._family.loglik(self._sample.y, self.fitted, trials))

    def _total(self, rows: Array) -> float:
        return self._sample.total(rows)

    def _explains(self) -> Any:
        """Poisson's is a limit of the negative binomial likelihood, but the binomial is nested in neither."""
        return np.append(super()._explains(), self._family.name == "binomial")

    def _statistics(self) -> list[tuple[str, str]]:
        return if_at_hand(self._goodness_of_fit, list)

    def _goodness_of_fit(self) -> list[tuple[str, str]]:
        dispersion = "" if np.isnan(self.dispersion) else f"; Pearson dispersion {self.dispersion:.4g}"
        return [("Deviance", f"{self.deviance:,.6g}{dispersion}")]


class AbsorbedGLMFit(AbsorbedFit, GLMFit):
    """The result of `glm` with absorbed effects. Its log-likelihood leaves out singletons, as `nobs` does."""

    def _total(self, rows: Array) -> float:
        return self._counting.total(rows)


def _predictor(family: Family, root: Root, sample: Sample) -> Array:
    """η at the estimates."""
    outcome = as_proportions(sample).y
    effects = fitted_effect(root, sample, lambda rows: family.link.link(outcome[rows]))
    return times(sample.X, root.params[: sample.X.shape[1]]) + (sample.shift + effects)


def _pearson(family: Family, root: Root, sample: Sample, *_: Any) -> float:
    """Pearson's χ²."""
    require_unchanged(root)
    eta, sample = _predictor(family, root, sample), as_proportions(sample)
    with np.errstate(all="ignore"):
        mu = family.link.inverse(eta)
        return sample.total(np.where(sample.y == mu, 0, (sample.y - mu) ** 2 / family.variance(mu)))


def _dispersion(root: Root, sample: Sample, family: Family) -> float:
    others = len(root.params) - sample.X.shape[1]  # the negative binomial's θ
    infinite = sum(len(found.directions) for found in root.undetermined if found.infinite)
    spare = root.nobs - (estimated(root) + infinite - others)
    return sample.sum_at(root, partial(_pearson, family)) / spare if spare > 0 else np.nan


def _extras(sample: Sample) -> dict[str, Array]:
    """The columns that ψ takes by keyword."""
    columns = {"offset": sample.offset, "trials": sample.columns.get("trials")}
    return {role: column for role, column in columns.items() if column is not None}


def _arguments(family: Family, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    sample = checked_outcome(sample, family)
    return sample, (sample.y, sample.X, *_extras(sample).values())


@dataclass(frozen=True)
class _Equations:
    """ψ(y, X, *columns, params), where `roles` names the columns. A θ that is not known is the last parameter."""

    family: Family
    roles: tuple[str, ...]

    def __call__(self, y: Any, X: Any, *rest: Any) -> Any:
        return self._equations(y, X, rest[:-1], rest[-1])[0]

    def with_effects(self, y: Any, X: Any, *rest: Any) -> tuple[Any, Any]:
        """The same with each row's effects as a last argument; and each row's score in η."""
        own, score = self._equations(y, X, rest[:-2], *rest[-2:])
        return np.column_stack(own) if isinstance(own, tuple) else own, score

    def _equations(
        self, y: Any, X: Any, values: Sequence[Any], params: Any, effects: Any = None
    ) -> tuple[Any, Any]:
        columns, family = dict(zip(self.roles, values, strict=True)), self.family
        if has_theta := family.lacks_theta:
            params, family = params[:-1], replace(family, theta=params[-1])  # type: ignore[call-arg]
        shifts = [shift for shift in (effects, columns.get("offset")) if shift is not None]
        eta, trials = sum(shifts, X @ params), columns.get("trials")
        score = family.score(y, eta) if trials is None else trials * family.score(y / trials, eta)
        own = X * score[:, None]
        return (own, family.theta_score(y, eta)) if has_theta else own, score  # type: ignore[attr-defined]


def _pose(
    sample: Sample, family: Family, data: tuple[Any, ...], start: Array | None = None
) -> tuple[Problem, Any, tuple[Any, ...]]:
    """The problem, with its ψ and data. The negative binomial's θ needs a `start` for all the parameters."""
    psi = _Equations(replace(family, vetted=True), tuple(_extras(sample)))
    arguments = partial(_arguments, family)
    names = sample.names_with("theta") if family.lacks_theta else sample.names
    options: dict[str, Any] = {"made": data, "recount": "trials" in sample.columns}
    if not sample.absorbed:
        start = starting_values(as_proportions(sample), family) if start is None else start
        return sample.pose_by_part(psi, arguments, start, names, **options), psi, data
    plain = replace(family, theta=np.inf) if family.lacks_theta else family  # type: ignore[call-arg]
    level = starting_level(as_proportions(sample), plain) - typical_offset(sample, plain)
    start = np.zeros(len(names)) if start is None else start
    return pose_with_effects(sample, psi.with_effects, arguments, start, names, level=level, **options)


def _model(sample: Sample, family: Family, root: Root) -> Covariance:
    if not family.has_dispersion:
        return Information("model", "inverse observed information")
    description = "inverse observed information, times Pearson's dispersion"
    notes = () if sample.weights is None else (_PRECISIONS,)
    return ModelBased(
        partial(_dispersion, sample=sample, family=family), description, root.nobs - estimated(root), notes
    )


def _require_inside(sample: Sample, family: Family, root: Root) -> None:
    """Refuse a fitted mean of zero. Under the square root alone, ψ vanishes there as it does at a root."""
    if family.link.name != "sqrt" or not family.power or is_reviving():
        return
    eta = abs(_predictor(family, root, sample))[sample.mass > 0]
    if eta.min() <= _ON_BOUND * eta.max():
        raise ConvergenceError("Some fitted means are zero, where no standard error is valid.", [root.params])


def _is_small_table(sample: Sample, family: Family, root: Root) -> bool:
    """Whether the data are counts in so few rows that their residuals cannot estimate a variance."""
    if family.name not in ("binomial", "poisson") or root.nobs - estimated(root) >= _SPARE_ROWS:
        return False
    used = sample.mass > 0
    counts = sample.y[used]
    return bool((counts == np.round(counts)).all() and (sample.weights_and_freq[0][used] == 1).all())


@model_entry
def glm(
    y: Any,
    X: Any,
    *,
    family: str = "gaussian",
    link: str | None = None,
    absorb: Any = None,
    offset: Any = None,
    trials: Any = None,
    power: float | None = None,
    theta: float | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
) -> GLMFit:
    r"""A generalised linear model: $\psi = x\,(y - \mu)\,\mu'(\eta)/V(\mu)$, with η = Xβ + offset.

    Parameters
    ----------
    y, X
        A formula and a frame; or the outcome and a design matrix, which is used as given.
    family : str
        "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "tweedie" or "negative_binomial".
        "quasibinomial" and "quasipoisson" have a dispersion, which matters to `cov="model"` alone.
    link : str, optional
        "identity", "log", "logit", "probit", "cloglog", "cauchit", "sqrt", "inverse" or "inverse_squared".
        By default the canonical link, and the logarithm for Tweedie and negative binomial models.
    absorb : names or columns, optional
        Factors whose effects are absorbed, as are those after a bar: `"y ~ x | firm + region:year"`.
    offset : column, optional
        A term of η whose coefficient is 1, such as the logarithm of exposure.
    trials : column or number, optional
        For binomial data whose outcome counts successes. Each row is still one independent unit.
    power : float
        For Tweedie models, the p in the variance μᵖ.
    theta : float, optional
        For negative binomial models, the θ in the variance μ + μ²/θ. By default it is estimated jointly,
        as the last parameter.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`, and with a formula they may name columns. `cov="model"` is the inverse observed
        information, times Pearson's dispersion if the family has one. It is the default for binomial or
        Poisson counts with fewer than ten more rows than parameters.

    Examples
    --------
    >>> fit = glm("y ~ x", {"y": [1, 2, 4, 7], "x": [0, 0, 1, 1]}, family="poisson")
    >>> fit.transform(np.exp).params.round(4)
    array([1.5   , 3.6667])
    """
    from esteq.equations import families

    kind = families.family_of(family, link, power=power, theta=theta)
    sample = read(
        y, X, Form(outcomes=2, binary=kind.name == "binomial", takes_offset=True),
        weights=weights, freq=freq, cluster=cluster, cov=cov, offset=offset, columns={"trials": trials},
        on_disk=True, absorb=absorb, bars=with_effects, **shared,
    )  # fmt: skip
    (sample, made), names = _arguments(kind, sample), sample.names
    if isinstance(kind, families.Binomial) and kind.link.name == "probit" and "trials" not in sample.columns:
        kind = replace(kind, binary=sample.known_for_all((sample.y == 0) | (sample.y == 1)))
    joint = kind.lacks_theta
    first = families.family_of("poisson", link) if joint else kind
    known = tuple(key for key in sample.declared_nuisance if key not in ("theta", len(names)))
    problem, psi, data = _pose(replace(sample, declared_nuisance=known) if joint else sample, first, made)
    try:
        root = problem.solve()
        _require_inside(sample, first, root)
    except ConvergenceError as error:
        if kind.link.name not in _EDGED.get(kind.name, ("identity", "sqrt")):
            raise
        remedy = "the logit link, or family='poisson'" if kind.name == "binomial" else "the log link"
        raise ConvergenceError(
            f"{error} The {kind.link.name} link can take the mean out of the family's range, so the best fit "
            f"may lie on the edge of it. Try {remedy}.",
            error.history,
        ) from None
    if joint:
        means = first.link.inverse(_predictor(first, root, sample))
        problem, psi, data = _pose(sample, kind, made, np.append(root.params, starting_theta(sample, means)))
        root = problem.solve()
        kind = families.family_of(family, link, theta=float(root.params[-1]))
    title = (
        f"GLM, {'quasi-' if kind.quasi else ''}{kind.name.replace('_', ' ')} with the {kind.link.name} link"
    )
    model = _model(sample, kind, root)
    if cov is None and cluster is None and _is_small_table(sample, kind, root):
        sample = replace(sample, covariance=model if kind.quasi else Information("model", _SMALL_TABLE))
    result = AbsorbedGLMFit if sample.absorbed else GLMFit
    return result(root, problem.layout, sample, psi, data, model, title=title, family=kind)
