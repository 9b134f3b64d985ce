"""One ψ for every method, target population and number of arms.

With eₖ the propensity and mₖ the outcome model of arm k, and Aₖ its indicator, each arm's mean solves

    T (mₖ − μₖ) + wₖ (y − mₖ),   where wₖ = h Aₖ / eₖ.

The tilting function h(e) defines the target population (Li, Morgan and Zaslavsky, 2018), and T is a row's
membership of it, with E[T | x] = h. The g-formula keeps the first term; weighting has μₖ or 0 in place of mₖ.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from esteq._types import Array
from esteq.equations.families import Family
from esteq.equations.linear import glm

# Each contrast's parameter, and its equation in that and the means of an arm and of the control.
CONTRASTS = {
    "difference": lambda theta, arm, control: arm - control - theta,
    "log_ratio": lambda theta, arm, control: arm - np.exp(theta) * control,
    "log_odds_ratio": lambda theta, arm, control: arm * (1 - control) - np.exp(theta) * control * (1 - arm),
}


@dataclass(frozen=True)
class Effect:
    """ψ, as a function of the arrays that `roles` names and then of the parameters.

    The roles are "y"; "assigned", "groups" and "observed", which are indicators; the designs "W" and "C" of the
    propensity and of censoring, and "X" of the outcome, with "X 0", "X 1", ... had everyone been in each arm;
    and, in place of those models, their known or cross-fitted values "e", "seen" and "m".
    """

    roles: tuple[str, ...]
    method: str
    estimand: str
    contrast: str
    family: Family | None = None
    normalize: bool = True
    clip: tuple[float, float] | None = None
    cross_fitted: bool = False

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        data, theta = dict(zip(self.roles, arguments[:-1], strict=True)), arguments[-1]
        means, count = _arm_means(theta, data), data["assigned"].shape[1]
        rows = [
            row(mean) if "groups" not in data else data["groups"] * row(data["groups"] @ mean)[:, None]
            for row, mean in zip(self._arm_equations(data, theta), means, strict=True)
        ]
        own = theta[self.contrast] if count == 2 else theta[self.contrast].reshape(count - 1, -1)
        gaps = CONTRASTS[self.contrast](own, means[0] if count == 2 else _column(means[:-1]), means[-1])
        blocks = {"treated": rows[0], "control": rows[1]} if count == 2 else {"mean": np.column_stack(rows)}
        return {
            self.contrast: gaps if count == 2 else gaps.ravel(),
            **blocks,
            **self.working_models(data, theta),
        }

    def propensities(self, data: Mapping[str, Any], theta: Mapping[str, Any]) -> list[Array]:
        """Each arm's, before any clipping."""
        count = data["assigned"].shape[1]
        if "e" in data:
            return [data["e"][:, arm] for arm in range(count)]
        if count == 2:
            treated = expit(data["W"] @ theta["propensity"])
            return [treated, 1 - treated]
        odds = [np.exp(data["W"] @ alpha) for alpha in theta["propensity"]]
        control: Any = 1 / (1 + sum(odds))
        return [*(odd * control for odd in odds), control]

    def weights(self, data: Mapping[str, Any], theta: Mapping[str, Any]) -> tuple[Array, Any]:
        """Each row's weight in its own arm, and the tilting function."""
        e: Any = self.propensities(data, theta)
        if self.clip is not None:
            low, high = self.clip
            e = (
                [np.clip(e[0], low, high), np.clip(e[1], 1 - high, 1 - low)]
                if len(e) == 2
                else np.clip(e, low, high)
            )
        tilt = self.tilt(e)
        # As booleans, the indicators show that this denominator cannot change sign, so no pole is sought.
        weight = tilt / sum((data["assigned"][:, arm] > 0) * own for arm, own in enumerate(e))
        if "seen" in data or "C" in data:
            seen = data["seen"] if "seen" in data else expit(data["C"] @ theta["censoring"])
            weight = weight * data["observed"] / seen
        return weight, tilt

    def tilt(self, e: Any) -> Any:
        if self.estimand == "overlap":
            return e[0] * e[1] if len(e) == 2 else 1 / sum(1 / own for own in e)
        return {"ate": 1.0, "att": e[0], "atc": e[-1]}[self.estimand]

    def _arm_equations(self, data: Mapping[str, Any], theta: Mapping[str, Any]) -> list[Any]:
        """For each arm, its equation as a function of its mean."""
        y, assigned = data["y"], data["assigned"]
        weight, tilt = self.weights(data, theta) if "W" in data or "e" in data else (0.0, 1.0)
        member = {"att": assigned[:, 0], "atc": assigned[:, -1]}.get(self.estimand, tilt)
        if self.estimand == "overlap" and self.cross_fitted:
            # h plus its first-order error, so that the learner's mistakes do not shift the population.
            member = self.weights({role: data[role] for role in ("assigned", "e")}, theta)[0] ** 2

        def equation(arm: int) -> Any:
            w = assigned[:, arm] * weight
            if self.method == "ipw":
                return lambda mean: w * (y - mean) if self.normalize else w * y - member * mean
            m = self._predicted(data, theta, arm)
            if self.method == "gformula":
                return lambda mean: member * (m - mean)
            return lambda mean: member * (m - mean) + w * (y - m)

        return [equation(arm) for arm in range(assigned.shape[1])]

    def _predicted(self, data: Mapping[str, Any], theta: Mapping[str, Any], arm: int) -> Array:
        if "m" in data:
            return data["m"][:, arm]
        assert self.family is not None
        return self.family.link.inverse(data[f"X {arm}"] @ theta["outcome"])

    def working_models(self, data: Mapping[str, Any], theta: Mapping[str, Any]) -> dict[str, Any]:
        blocks = {}
        if "W" in data:
            W, others = data["W"], self.propensities(data, theta)[:-1]
            scores = [W * (data["assigned"][:, arm] - e)[:, None] for arm, e in enumerate(others)]
            blocks["propensity"] = scores[0] if len(scores) == 1 else np.hstack(scores)
        if "C" in data:
            C = data["C"]
            blocks["censoring"] = C * (data["observed"] - expit(C @ theta["censoring"]))[:, None]
        if "X" in data:
            assert self.family is not None
            scores = glm(data["y"], data["X"], theta["outcome"], family=self.family)
            blocks["outcome"] = scores * data["observed"][:, None] if "observed" in data else scores
        return blocks


def _arm_means(theta: Mapping[str, Any], data: Mapping[str, Any]) -> list[Any]:
    """Each arm's mean: a number, or one for each group."""
    if "mean" not in theta:
        return [theta["treated"], theta["control"]]
    means = theta["mean"].reshape(data["assigned"].shape[1], -1)
    return [mean if "groups" in data else mean[0] for mean in means]


def _column(means: list[Any]) -> Array:
    return np.stack(means).reshape(len(means), -1)
