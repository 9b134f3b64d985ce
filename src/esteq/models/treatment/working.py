"""The parametric working models: their designs, starts and names. Each group has models of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.errors import InputError, listing
from esteq.linalg.matrices import dense, or_one
from esteq.models.columns import dense_design, take_each
from esteq.models.inputs.grouping import Grouping
from esteq.models.inputs.sample import Design, Sample
from esteq.models.least_squares import MISSES_CONSTANT, constant_column
from esteq.models.regression.glm_start import starting_values
from esteq.models.treatment.study import Study, by_group

if TYPE_CHECKING:
    from esteq.equations.families import Family
    from esteq.models.treatment.equations import Effect

_SUMS_TO_ONE = 0.005  # probabilities may have been rounded, as in 0.333 for each of three arms


@dataclass
class Working:
    """The arrays that ψ gets, by role, and the parameters of the models among them."""

    data: dict[str, Any] = field(default_factory=dict)
    init: dict[str, Array] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)

    def add(
        self, study: Study, key: str, designs: Mapping[str, Any], start: Array, labels: Sequence[str]
    ) -> None:
        """A model with a coefficient for each label, in each row of `start`, in each group."""
        for role, X in designs.items():
            self.data[role] = study.in_each_group(X)
        self.init[key] = start.repeat(study.groups.size, axis=-1)
        self.names += study.labelled(key, labels)


def labels_of(design: Design) -> list[str]:
    return list(design.labels or map(str, range(design.X.shape[1])))


def with_intercept(design: Design, sample: Sample) -> Design:
    """Confounders that span no constant get one: a nuisance model through the origin biases the effect."""
    if constant_column(design.X):
        return design
    X = dense_design(design.X)
    (rows,) = take_each(sample.counted, X)
    rows = rows / or_one(abs(rows).max(axis=0))
    if abs(1 - rows @ np.linalg.lstsq(rows, np.ones(len(rows)))[0]).max() < MISSES_CONSTANT:
        return design
    return replace(design, X=np.column_stack([np.ones(len(X)), X]), labels=("Intercept", *labels_of(design)))


def names_treatment(sample: Sample) -> bool:
    """Whether the outcome's formula uses the treatment's column."""
    source = sample.source
    return source is not None and source.named.get("treatment") in sample.designs["X"].encoding.variables


def add_propensity(working: Working, study: Study) -> None:
    """A logistic or multinomial model; under stratified randomisation, each stratum's own shares."""
    design, others = study.sample.designs["propensity"], study.arm_names[:-1]
    W, labels = design.X, labels_of(design)
    if columns := study.sample.labels("strata"):
        strata = Grouping.of(study.sample, columns)
        W, labels = (
            by_group(np.ones((len(strata.codes), 1)), strata),
            [f"stratum {name}" for name in strata.short_names],
        )
    if len(others) == 1:
        working.add(study, "propensity", {"W": W}, np.zeros(len(labels)), labels)
    else:
        start = np.zeros((len(others), len(labels)))
        working.add(study, "propensity", {"W": W}, start, [f"{arm}: {x}" for arm in others for x in labels])


def propensity_alone(study: Study, psi: Effect, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and the estimates of the propensity model, fitted apart from the rest."""
    working = Working({"assigned": study.assigned})
    add_propensity(working, study)

    def score(assigned: Array, W: Any, theta: Mapping[str, Any]) -> dict[str, Any]:
        return psi.working_models({"assigned": assigned, "W": W}, theta)

    problem = study.sample.pose(score, list(working.data.values()), working.init, **options)
    return working.data, problem.layout.unpack(problem.solve().params)


def known_propensities(study: Study, given: Any) -> Array:
    """(rows, arms), from the probability of the first of two arms, or from a dict with every arm's."""
    sample, arms = study.sample, study.arms.values
    if isinstance(given, Mapping):
        valid = set(given) == set(arms) and all(isinstance(p, Real) and float(p) > 0 for p in given.values())
        if not (valid and abs(sum(given.values()) - 1) < _SUMS_TO_ONE):
            raise InputError(
                f"The known propensity needs a probability for each of {listing(arms)}, with a sum of 1."
            )
        return np.tile([given[arm] / sum(given.values()) for arm in arms], (sample.rows.n, 1))
    if len(arms) > 2:
        raise InputError(
            f"With the arms {listing(arms)}, give the known propensity as a dict with one for each."
        )
    treated = sample.numbers("known_propensity")
    assert treated is not None
    sample.require((treated > 0) & (treated < 1), treated, "known_propensity", "must be between 0 and 1")
    return np.column_stack([treated, 1 - treated])


def add_censoring(working: Working, study: Study) -> None:
    design = study.sample.designs["censoring"]
    working.add(study, "censoring", {"C": design.X}, np.zeros(len(design.names)), labels_of(design))


def counterfactual_designs(study: Study) -> list[Any] | None:
    """The outcome's design had everyone been in each arm; None if it lacks the treatment, so each has a model."""
    sample, design = study.sample, study.sample.designs["X"]
    if sample.source is not None and names_treatment(sample):
        name = sample.source.named["treatment"]
        return [sample.source.changed({name: arm}).matrix(design) for arm in study.arms.values]
    X, treated = design.X, study.assigned[:, 0]
    for place in np.flatnonzero(treated @ X == treated.sum()):
        if (dense(X[:, [place]])[:, 0] == treated).all():
            raise InputError(
                f"Column {labels_of(design)[place]!r} of X is the treatment. X must hold the confounders alone; "
                "with a formula, give treatment= as the column's name."
            )
    return None


def add_outcome(working: Working, study: Study, family: Family) -> None:
    seen = sample = study.sample
    if study.observed is not None:
        seen = replace(sample, weights=sample.mass * study.observed, freq=None)
    labels, start = labels_of(sample.designs["X"]), starting_values(seen, family)
    worlds = counterfactual_designs(study)
    if worlds is None:
        labels = [f"{arm}: {label}" for arm in study.arm_names for label in labels]
        start = np.tile(start, len(study.arm_names))
    designs = {"X": sample.X, **{f"X {arm}": world for arm, world in enumerate(worlds or ())}}
    working.add(study, "outcome", designs, start, labels)
