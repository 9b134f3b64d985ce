"""A regression with absorbed effects, as equations for `Effects`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.effects import partialled_at_start
from esteq.api.problem import Problem, pose
from esteq.effects.result import effects_of
from esteq.models.inputs.sample import Arguments, Sample
from esteq.models.least_squares import constant_column
from esteq.solve.root import Root


@dataclass(frozen=True)
class WithEffects:
    """ψ(*data, *slopes, params), where `params` has the coefficients and each row's own effects.

    `equations(*data, beta, effects)` gives the coefficients' equations, and the residual that each level sums.
    """

    equations: Callable[..., tuple[Any, Any]]
    keys: tuple[str, ...]
    sloped: tuple[str, ...]  # the keys whose effects multiply a column

    @property
    def own(self) -> str:
        """The key of the coefficients."""
        key = "beta"
        while key in self.keys:
            key += "_"
        return key

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        *data, params = arguments
        count = len(data) - len(self.sloped)
        slopes = dict(zip(self.sloped, data[count:], strict=True))
        first, *others = (params[key] * slopes[key] if key in slopes else params[key] for key in self.keys)
        beta = params[self.own] if params[self.own].size else np.zeros(0)  # a record has no empty parameter
        own, residual = self.equations(*data[:count], beta, sum(others, first))
        return {self.own: own} | {
            key: residual * slopes[key] if key in slopes else residual for key in self.keys
        }


def linear(y: Any, X: Any, *rest: Any) -> tuple[Any, Any]:
    """The equations of least squares; or of instrumental variables, if Z follows X."""
    *instruments, beta, effects = rest
    residual = y - X @ beta - effects
    return (instruments[0] if instruments else X) * residual[:, None], residual


def slopes_of(sample: Sample) -> dict[str, Array]:
    return {key: factor.slope for key, factor in sample.absorbed.items() if factor.slope is not None}


def _equations(sample: Sample, own: Callable[..., Any], start: Array) -> tuple[WithEffects, dict[str, Any]]:
    """ψ with the sample's effects, and its `init`."""
    psi = WithEffects(own, tuple(sample.absorbed), tuple(slopes_of(sample)))
    return psi, {psi.own: start} | {key: factor.effects for key, factor in sample.absorbed.items()}


def _with_slopes(arguments: Arguments, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    sample, data = arguments(sample)
    return sample, (*data, *slopes_of(sample).values())


def pose_with_effects(
    sample: Sample,
    equations: Callable[..., tuple[Any, Any]],
    arguments: Arguments,
    start: Array,
    names: Sequence[str],
    *,
    made: Sequence[Any] | None = None,
    level: float = 0.0,
    recount: bool = False,
) -> tuple[Problem, WithEffects, tuple[Any, ...]]:
    """`pose_by_part` with the sample's effects, which add up to `level` at the start; and its ψ and data."""
    psi, init = _equations(sample, equations, start)
    if intercepts := [key for key in psi.keys if key not in psi.sloped]:
        if level:
            init[intercepts[0]] = first = copy.copy(init[intercepts[0]])
            first.start = float(level)
        if sample.source is None and (constant := constant_column(sample.X)):  # a matrix keeps its intercept
            sample = replace(sample, declared_nuisance=(*sample.declared_nuisance, constant[0]))
    data = (*(arguments(sample)[1] if made is None else made), *slopes_of(sample).values())
    problem = sample.pose_by_part(
        psi, partial(_with_slopes, arguments), init, names, made=data, recount=recount
    )
    return problem, psi, data


def pose_linear(
    sample: Sample, arguments: Arguments, names: Sequence[str], made: Sequence[Any] | None = None
) -> tuple[Problem, Callable[..., Any], tuple[Any, ...]]:
    """Least squares on the data (y, X), or instrumental variables on (y, X, Z), with any effects absorbed."""
    from esteq.equations import linear as plain

    sample, made = arguments(sample) if made is None else (sample, tuple(made))
    start = np.zeros(len(names))
    if sample.absorbed:
        return pose_with_effects(sample, linear, arguments, start, names, made=made)
    psi = plain.ols if len(made) == 2 else plain.iv
    return sample.pose_by_part(psi, arguments, start, names, made=made), psi, made


def within(sample: Sample, columns: Array) -> Array:
    """What is left of the columns once any effects are partialled out, by weighted least squares."""
    if not sample.absorbed:
        return columns
    matrix = np.asarray(columns, float).reshape(len(columns), -1)
    psi, init = _equations(sample, linear, np.zeros(matrix.shape[1]))
    # With a residual of one, the scores are X.
    data = np.ones(len(matrix)), matrix, *slopes_of(sample).values()
    return partialled_at_start(pose(psi, data, init, weights=sample.counts).system).reshape(columns.shape)


def estimated(root: Root) -> int:
    """The number of free parameters, with the levels of any effects that are not redundant."""
    found = effects_of(root)
    return root.k if found is None else root.k + found.count


def fitted_effect(root: Root, sample: Sample, limits: Callable[[Array], Array]) -> Array | float:
    """The sum of each row's effects, or 0. Separated rows have theirs from `limits`, given their positions."""
    if (found := effects_of(root)) is None:
        return 0.0
    sample.require_all_rows("A figure for each row of a model with absorbed effects")
    total = found.total([groups.codes for groups in found.equations.factors], slopes_of(sample))
    with np.errstate(divide="ignore"):
        total[found.separated] = limits(found.separated)
    return total
