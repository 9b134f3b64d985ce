"""The result of `ate`, with its checks of overlap."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import read_only
from esteq.errors import EsteqError
from esteq.models.base import ModelFit


class Arms(NamedTuple):
    """One value for each arm."""

    treated: Any
    control: Any


class AteFit(ModelFit):
    """The contrast, the mean outcomes "treated" and "control", then the nuisance models' coefficients."""

    def __init__(self, *args: Any, treatment: Array, clip: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._treatment, self._clip = treatment, clip

    @property
    def effect(self) -> float:
        """The difference, or the ratio, of the two means."""
        return float(np.exp(self.params[0]) if self.names[0] == "log_ratio" else self.params[0])

    @cached_property
    def propensity(self) -> Array:
        """Each row's probability of treatment, before any clipping. The g-formula fits it only on request."""
        from scipy.special import expit

        from esteq import equations

        design, theta = self._sample.designs["propensity"], self._layout.unpack(self._point)
        alpha = theta.get("propensity")
        if alpha is None:
            logistic, start = partial(equations.glm, family="binomial"), np.zeros(len(design.names))
            problem = self._sample.pose(logistic, (self._treatment, design.X), start, design.names)
            alpha = problem.solve().params
        return read_only(expit(design.X @ alpha))

    def _by_arm(self, summary: Callable[[Array, Array, Array], Any]) -> Arms:
        """`summary(propensity, weight, freq)` of the rows that count in each arm."""
        from esteq.equations.causal import inverse_weights

        a, (weights, freq) = self._treatment, self._sample.weights_and_freq
        weights = weights * np.add(*inverse_weights(a, self.propensity, self._clip))
        arms = ((a == arm) & (weights * freq > 0) for arm in (1, 0))
        return Arms(*(summary(self.propensity[rows], weights[rows], freq[rows]) for rows in arms))

    @property
    def overlap(self) -> Arms:
        """The least and the greatest propensity in each arm."""
        return self._by_arm(lambda pi, w, freq: (float(pi.min()), float(pi.max())))

    @property
    def effective_size(self) -> Arms:
        """Kish's (Σw)²/Σw² in each arm, where w is the inverse probability weight times `weights`."""
        return self._by_arm(lambda pi, w, freq: float((freq @ w) ** 2 / (freq @ w**2)))

    def _ratio_interval(self) -> str:
        if isinstance(self._errors, str) or self._unknown[0]:
            return ""
        lower, upper = self[0].exp().conf_int()[0]
        return f", with a 95% interval from {lower:.4g} to {upper:.4g}"

    def _details(self) -> list[tuple[str, str]]:
        lines = [*super()._details()]
        if self.names[0] == "log_ratio":
            lines.append(
                ("Ratio", f"{self.effect:.4g}{self._ratio_interval()}: the exponential of log_ratio")
            )
        try:
            ranges, sizes = self.overlap, self.effective_size
        except EsteqError as error:
            return [*lines, ("Overlap", f"in doubt, as the propensity cannot be fitted. {error}")]
        counts = self._by_arm(lambda pi, w, freq: round(freq.sum()))
        for arm, (low, high), size, count in zip(Arms._fields, ranges, sizes, counts, strict=True):
            text = f"{count:,}, effective size {size:,.1f}; propensity from {low:.3g} to {high:.3g}"
            lines.append((arm.capitalize(), text))
        return [*lines, *([("Clipping", f"propensities are held within {self._clip}")] if self._clip else [])]
