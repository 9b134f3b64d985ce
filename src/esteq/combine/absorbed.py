"""The covariance of joined steps, where some have absorbed effects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Step, transfer_of
from esteq.cov.base import Covariance
from esteq.cov.choose import estimate
from esteq.cov.variance import Variance
from esteq.influence.base import Need
from esteq.influence.joint import JointInfluence, Part


def absorbs(step: Step) -> bool:
    """Whether its small-sample factors count effects that are not among its directions."""
    return step.influence.scores.k > step.k


def counting_effects(steps: Sequence[Step], variance: Variance, influence: Any) -> Array:
    """The matrix, where each step with absorbed effects has the factor that it would have by itself.

    A common factor would count the same effects once for each fit, and inflate the errors of a fit without any.
    """
    if variance.label not in ("HC1", "CR1S") or not any(map(absorbs, steps)):
        return variance.matrix
    transfer = transfer_of(steps)
    back, factors = np.linalg.inv(transfer), np.ones(influence.k)
    alone = back @ variance.matrix @ back.T
    for step, span in zip(steps, influence.spans, strict=True):
        if absorbs(step):
            own = step.sampled.resolve(step.covariance).estimate(step.influence).matrix
            factors[span] = np.sqrt(np.trace(own) / np.trace(alone[span, span]))
    return (transfer * factors) @ alone @ (transfer * factors).T


def estimate_with_effects(
    covariance: Covariance, influence: JointInfluence, steps: Sequence[Step], withhold: bool
) -> Variance:
    """`estimate`. Where that needs leverage, a step's effects get further directions, which are then dropped."""
    if Need.LEVERAGE not in covariance.needs or not any(map(absorbs, steps)):
        return estimate(covariance, influence, withhold)
    parts: list[Part] = []
    for step, part in zip(steps, influence.parts, strict=True):
        own: Any = part.influence
        if feed := part.feed:
            extra = {i: parts[i].influence.k - x.shape[1] for i, x in feed.tangents.items()}
            feed = feed._replace(
                tangents={i: np.pad(x, ((0, 0), (0, extra[i]))) for i, x in feed.tangents.items()}
            )
        elif absorbs(step):
            own = own.widened(step.sampled.resolve(step.covariance)) or own
        parts.append(replace(part, influence=own, feed=feed))
    wide = JointInfluence(parts, influence.data)
    shown = np.concatenate(
        [span.start + np.arange(step.k) for step, span in zip(steps, wide.spans, strict=True)]
    )
    return estimate(covariance, wide, withhold).narrowed(shown)
