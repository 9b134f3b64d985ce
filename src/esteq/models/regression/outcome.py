"""The outcome of a model with a family, which may be counts of successes among trials."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from esteq.errors import InputError
from esteq.models.inputs.sample import Sample

if TYPE_CHECKING:
    from esteq.equations.families import Family


def as_proportions(sample: Sample) -> Sample:
    """Any counts of successes as proportions, weighted by their trials."""
    if (trials := sample.columns.get("trials")) is None:
        return sample
    weights = trials if sample.weights is None else trials * sample.weights
    return replace(sample.with_design(y=sample.y / np.where(trials > 0, trials, np.nan)), weights=weights)


def checked_outcome(sample: Sample, family: Family) -> Sample:
    """The sample with one valid outcome, and any trials among its columns."""
    y, trials, name = sample.y, sample.numbers("trials"), sample.outcome
    if (trials is not None or y.ndim == 2) and family.name != "binomial":
        raise InputError(
            f"Trials, or an outcome of two columns, need family='binomial', not {family.name!r}."
        )
    if y.ndim == 2:
        if trials is not None:
            raise InputError("Give the trials as trials=, or through cbind(successes, failures); not both.")
        sample, trials = sample.with_design(y=y[:, 0].copy()), y.sum(axis=1)
    if trials is None:
        remedy = (
            "For counts of successes, pass trials=." if family.name == "binomial" else "Use another family."
        )
        sample.require(family.allows(y), y, name, f"{family.rule} in a {family.name} model", remedy)
        return sample
    y = sample.y
    sample.require((y >= 0) & (y <= trials), y, name, "must count successes, from 0 to the row's trials")
    if (y != np.round(y)).any() and y.max() <= 1 < trials.max():
        raise InputError(
            f"With trials, {name!r} must count successes, but it holds proportions. Multiply them."
        )
    if not trials.all():  # such a row is no observation
        sample = replace(sample, freq=(trials > 0) * (1.0 if sample.freq is None else sample.freq))
    return replace(sample, columns={**sample.columns, "trials": trials})
