"""The covariance of joined steps, where some have absorbed effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Step, transfer_of
from esteq.cov.base import Covariance
from esteq.cov.choose import estimate
from esteq.cov.variance import Variance
from esteq.influence.base import Influence, Need
from esteq.influence.joint import JointInfluence, Part, spans_of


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
    """`estimate`, with the further directions that a step's effects need for their leverage."""
    wider = [
        part.influence.widened(step.sampled.resolve(step.covariance))
        if Need.LEVERAGE in part.influence.lacks and not part.feed
        else None
        for step, part in zip(steps, influence.parts, strict=True)
    ]
    if not any(wider):
        return estimate(covariance, influence, withhold)
    parts: list[Part] = []
    for part, own in zip(influence.parts, wider, strict=True):
        if feed := part.feed:
            extra = {i: parts[i].influence.k - x.shape[1] for i, x in feed.tangents.items()}
            feed = feed._replace(
                tangents={i: np.pad(x, ((0, 0), (0, extra[i]))) for i, x in feed.tangents.items()}
            )
        parts.append(replace(part, influence=own or part.influence, feed=feed))
    wide = JointInfluence(parts, influence.data)

    def narrow(size: Callable[[Influence], int]) -> Array:
        """The positions that the steps had before, among the directions or the parameters."""
        spans = spans_of([size(part.influence) for part in parts])
        pairs = zip(spans, steps, strict=True)
        return np.concatenate([span.start + np.arange(size(step.influence)) for span, step in pairs])

    return estimate(covariance, wide, withhold).narrowed(
        narrow(lambda x: x.k), narrow(lambda x: len(x.params))
    )
