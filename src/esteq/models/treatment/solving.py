"""Solve the equations of `ate`, and say in its own terms why they have no root or no error."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.data.params import Layout
from esteq.errors import ConvergenceError, IdentificationError, InputError, listing
from esteq.influence.base import Domain, to_directions
from esteq.models.inputs.sample import Sample
from esteq.models.treatment.study import Study
from esteq.models.treatment.working import Working, propensity_alone
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.models.treatment.equations import Effect

_NO_ERROR = 1e-10  # a single event gives a risk an error of about 1/n, which is far above this
_LONE_ARM = "One row or cluster alone has an arm's outcomes, so the scores cannot tell the error of its mean."
_NO_CHANCE = 1e-6  # a separated model's probability, or a learner's, that is below this is zero


def solved(
    study: Study, psi: Effect, data: dict[str, Any], models: Working
) -> tuple[Root, Layout, Effect, dict[str, Any]]:
    """The root and its layout, with the ψ and the data that it solves."""
    sample, (*others, control) = study.sample, study.arm_names
    middle = np.average(sample.y[sample.mass > 0], weights=sample.mass[sample.mass > 0]) or 0.5
    if len(others) == 1:
        names = {key: study.labelled(key) for key in (psi.contrast, "treated", "control")}
    else:
        pairs = [f"{arm} vs {control}" for arm in others]
        names = {
            psi.contrast: study.labelled(psi.contrast, pairs),
            "mean": study.labelled("mean", study.arm_names),
        }
    init: dict[str, Any] = {}
    for key, labels in names.items():
        start = 0.0 if key == psi.contrast else middle
        init[key] = start if labels == [key] else np.full(len(labels), start)
    # Every coefficient of a working model is a nuisance already.
    declared = tuple(key for key in sample.declared_nuisance if key not in sample.names)
    pose = partial(replace(sample, declared_nuisance=declared).pose, nuisance=list(models.init))
    labels = [*(label for own in names.values() for label in own), *models.names]
    if psi.cross_fitted:
        _require_overlap(psi, data, {}, sample, learnt=True)
    problem = pose(psi, list(data.values()), init | models.init, labels)
    try:
        root = problem.solve()
    except (ConvergenceError, IdentificationError):
        if data.keys().isdisjoint(("e", "overlapping")):  # the usual cause is a level that one arm lacks
            own, theta = propensity_alone(study, psi, nuisance=["propensity"])
            _require_overlap(psi, own, theta, sample, learnt=False)
            if (
                psi.estimand == "overlap"
                and (outside := psi.tilt(psi.propensities(own, theta)) <= _NO_CHANCE).any()
            ):
                # Their weight is zero in the limit. Once it is exactly so, their outcomes need no prediction.
                data = data | {"overlapping": 1.0 - outside}
                return solved(study, replace(psi, roles=tuple(data)), data, models)
        if psi.contrast != "difference":
            _require_means_in_range(study, psi, data, models)
        raise
    if any(found.infinite for found in root.undetermined) and (psi.method != "gformula"):
        _require_overlap(psi, data, problem.layout.unpack(root.params), sample, learnt=False)
    if not psi.normalize:
        root = replace(root, domains=_arms(study))
    return _without_certainties(root, len(labels) - len(models.names), sample), problem.layout, psi, data


def _arms(study: Study) -> tuple[Domain, ...]:
    """The rows that hold each arm's outcomes in each group, with its mean and the contrasts that use it.

    An unnormalised mean of one unit has an error that is just its size. With every other method such a unit fits
    itself, which the covariance finds unaided.
    """
    seen = (study.sample.mass > 0) & (True if study.observed is None else study.observed > 0)
    groups = study.groups.members()
    arms = study.assigned.shape[1]
    contrasts, means = np.split(np.arange((2 * arms - 1) * len(groups)).reshape(-1, len(groups)), [arms - 1])
    domains = []
    for arm, assigned in enumerate(study.assigned.T):
        using = contrasts if arm == arms - 1 else contrasts[[arm]]  # the last arm is the reference
        for group, rows in enumerate(groups):
            parameters = np.append(using[:, group], means[arm, group])
            domains.append(Domain(rows[seen[rows] & (assigned[rows] == 1)], parameters, _LONE_ARM))
    return tuple(domains)


def _without_certainties(root: Root, count: int, sample: Sample) -> Root:
    """Withhold the error of any of the first `count` parameters that has none only because an arm has no events."""
    nearest = np.minimum(abs(root.params[:count]), abs(root.params[:count] - 1))
    if nearest.min() > _NO_CHANCE or not np.isin(sample.y[sample.mass > 0], (0, 1)).all():
        return root
    floor = _NO_ERROR * to_directions(root.basis)[:, :count]
    reason = "In an arm whose outcomes are all 0 or all 1, the scores cannot tell the error of the risk."
    return replace(root, not_estimable=(root.inverse @ root.meat @ root.inverse.T, floor @ floor.T, reason))


def _require_means_in_range(study: Study, psi: Effect, data: dict[str, Any], models: Working) -> None:
    """Explain why a ratio has no logarithm, if its means do."""
    root, layout, *_ = solved(study, replace(psi, contrast="difference"), data, models)
    theta = layout.unpack(root.params)
    means = np.hstack([theta[key] for key in ("treated", "control", "mean") if key in theta])
    positive = (
        means * (1 - means)
        if psi.contrast == "log_odds_ratio"
        else means * np.sign(means[abs(means).argmax()])
    )
    negligible = _NO_CHANCE * abs(means).max()
    if (outside := ~(positive > negligible)).any():
        names = np.array(root.names[np.size(theta["difference"]) :][: len(means)])[outside].tolist()
        shown = np.where(abs(means) > negligible, means, 0)[outside]
        raise InputError(
            f"The {psi.contrast[4:].replace('_', ' ')} has no logarithm, since the mean of {listing(names)} "
            f"is {listing(float(f'{mean:.4g}') for mean in shown)}. Use contrast='difference'."
        ) from None


def _require_overlap(psi: Effect, data: dict[str, Any], theta: Any, sample: Sample, *, learnt: bool) -> None:
    """Refuse rows of the target population that have no chance of some arm, or of an outcome."""
    from scipy.special import expit

    e: Array = np.array(psi.propensities(data, theta))
    if learnt and psi.clip is not None:
        e = np.clip(e, min(psi.clip[0], 1 - psi.clip[1]), 1)
    with np.errstate(all="ignore"):
        targeted = (sample.mass > 0) & (psi.tilt(e) > _NO_CHANCE)
    seen = expit(data["C"] @ theta["censoring"]) if "C" in data else data.get("seen", np.ones(len(targeted)))
    if (rows := targeted & (seen < _NO_CHANCE)).any():
        raise IdentificationError(
            f"The censoring model gives {sample.rows.label(int(rows.argmax()))} no chance of an outcome, so no "
            "other row can stand for it. Drop such rows, merge their levels, or use method='gformula'."
        )
    if (rows := (targeted & (e.min(axis=0) < _NO_CHANCE)) if targeted.any() else sample.mass > 0).any():
        remedy = "merge their levels, or extrapolate by method='gformula' with the treatment in the formula"
        remedy = "or use clip=(0.01, 0.99) or a smoother learner" if learnt else remedy
        first = sample.rows.label(int(rows.argmax()))
        raise IdentificationError(
            f"The propensity model rules out an arm in {rows.sum():,} rows, first {first}"
            f"{'' if learnt else ', by separation'}. The arms do not overlap there, so no weighting can compare "
            f"them. Drop those rows, use estimand='overlap', {remedy}."
        ) from None
