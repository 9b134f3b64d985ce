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

# Each contrast's parameter, and its equation in that and the means of an arm and of the control.
CONTRASTS = {
    "difference": lambda theta, arm, control: arm - control - theta,
    "log_ratio": lambda theta, arm, control: arm - np.exp(theta) * control,
    "log_odds_ratio": lambda theta, arm, control: arm * (1 - control) - np.exp(theta) * control * (1 - arm),
}


@dataclass(frozen=True)
class Effect:
    """ψ, as a function of the arrays that `roles` names and then of the parameters.

    The roles are "y"; "assigned", "groups", "observed" and "overlapping", which are indicators; the designs "W",
    "C" and "X" of the propensity, of censoring and of the outcome; and, in place of those models, their known or
    cross-fitted values "e", "seen" and "m". "X 0", "X 1", ... are the outcome's design had everyone been in each
    arm. Without them, each arm has an outcome model of its own.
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
        count, groups = data["assigned"].shape[1], data.get("groups")
        if count == 2:
            means = [theta["treated"], theta["control"]]
        else:
            means = [mean[0] if groups is None else mean for mean in theta["mean"].reshape(count, -1)]
        rows = self._arm_equations(
            data, theta, means if groups is None else [groups @ mean for mean in means]
        )
        rows = rows if groups is None else [groups * row[:, None] for row in rows]
        contrast, own = CONTRASTS[self.contrast], theta[self.contrast]
        if count == 2:
            blocks = {self.contrast: contrast(own, *means), "treated": rows[0], "control": rows[1]}
        else:
            table = theta["mean"].reshape(count, -1)
            gaps = contrast(own.reshape(count - 1, -1), table[:-1], table[-1])
            blocks = {self.contrast: gaps.ravel(), "mean": tuple(rows)}
        return blocks | self.working_models(data, theta)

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
            bounds = [(low, high), (1 - high, 1 - low)] if len(e) == 2 else [(low, high)] * len(e)
            e = [np.clip(own, *bound) for own, bound in zip(e, bounds, strict=True)]
        tilt = self.tilt(e)
        # As booleans, the indicators show that this denominator cannot change sign, so no pole is sought.
        weight = tilt / sum((data["assigned"][:, arm] > 0) * own for arm, own in enumerate(e))
        if "seen" in data or "C" in data:
            seen = data["seen"] if "seen" in data else expit(data["C"] @ theta["censoring"])
            weight = weight * data["observed"] / seen
        if "overlapping" in data:
            return weight * data["overlapping"], tilt * data["overlapping"]
        return weight, tilt

    def tilt(self, e: Any) -> Any:
        if self.estimand == "overlap":
            return e[0] * e[1] if len(e) == 2 else 1 / sum(1 / own for own in e)
        return {"ate": 1.0, "att": e[0], "atc": e[-1]}[self.estimand]

    def _arm_equations(
        self, data: Mapping[str, Any], theta: Mapping[str, Any], means: list[Any]
    ) -> list[Any]:
        """Each arm's, given its mean in each row's group."""
        y, assigned = data["y"], data["assigned"]
        weight, tilt = self.weights(data, theta) if "W" in data or "e" in data else (0.0, 1.0)
        member = {"att": assigned[:, 0], "atc": assigned[:, -1]}.get(self.estimand, tilt)
        if self.estimand == "overlap" and self.cross_fitted:
            # h plus its first-order error, so that the learner's mistakes do not shift the population.
            member = self.weights({role: data[role] for role in ("assigned", "e")}, theta)[0] ** 2

        def equation(arm: int, mean: Any) -> Any:
            w = assigned[:, arm] * weight
            if self.method == "ipw":
                return w * (y - mean) if self.normalize else w * y - member * mean
            m = (
                data["m"][:, arm]
                if self.family is None
                else self.family.link.inverse(_predictor(data, theta, arm))
            )
            return member * (m - mean) if self.method == "gformula" else member * (m - mean) + w * (y - m)

        return [equation(arm, mean) for arm, mean in enumerate(means)]

    def working_models(self, data: Mapping[str, Any], theta: Mapping[str, Any]) -> dict[str, Any]:
        blocks: dict[str, Any] = {}
        if "W" in data:
            W, others = data["W"], self.propensities(data, theta)[:-1]
            scores = [W * (data["assigned"][:, arm] - e)[:, None] for arm, e in enumerate(others)]
            blocks["propensity"] = scores[0] if len(scores) == 1 else tuple(scores)
        if "C" in data:
            C = data["C"]
            blocks["censoring"] = C * (data["observed"] - expit(C @ theta["censoring"]))[:, None]
        if "X" in data and self.family is not None:
            y, X, seen = data["y"], data["X"], data.get("observed", 1.0) > 0
            if "X 0" in data:
                score = self.family.score(y, X @ theta["outcome"])
                blocks["outcome"] = X * (np.where(seen, score, 0.0) if "observed" in data else score)[:, None]
            else:
                fitted = [(data["assigned"][:, arm] > 0) & seen for arm in range(data["assigned"].shape[1])]
                blocks["outcome"] = tuple(
                    X * np.where(rows, self.family.score(y, _predictor(data, theta, arm)), 0.0)[:, None]
                    for arm, rows in enumerate(fitted)
                )
        return blocks


def _predictor(data: Mapping[str, Any], theta: Mapping[str, Any], arm: int) -> Array:
    """That of the outcome, had everyone been in this arm."""
    if f"X {arm}" in data:
        return data[f"X {arm}"] @ theta["outcome"]
    width = data["X"].shape[1]
    return data["X"] @ theta["outcome"][arm * width : (arm + 1) * width]
