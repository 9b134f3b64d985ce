"""The estimators of Kaplan and Meier (1958) and of Aalen and Johansen (1978), with their influence values.

At each time tⱼ of an event, hⱼₖ is the share of the mass Yⱼ at risk that fails of cause k, and hⱼ = Σₖhⱼₖ. Then

    Sⱼ = Sⱼ₋₁(1 − hⱼ)   and   Fⱼₖ = Fⱼ₋₁,ₖ + Sⱼ₋₁hⱼₖ.

The derivative of hⱼₖ in the mass of row i is (dNᵢⱼₖ − Yᵢⱼhⱼₖ)/Yⱼ, so the influence of any weighted sum along
a curve takes one running sum over the times and one over the rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.models.follow_up import with_slack
from esteq.models.risk_sets import RiskSets

SURVIVAL = 0  # the state of having had no event; the causes are the states from 1


class Steps(NamedTuple):
    """The estimates at each time of an event."""

    at_risk: Array
    failures: Array  # (times, causes)
    surviving: Array  # 1 − h
    curves: Array  # (times + 1, states): the probability of each state, with the start in the first row


def _ratio(top: Array, bottom: Array) -> Array:
    """Zero where `bottom` is, as `top` then is too."""
    return top / np.where(bottom > 0, bottom, np.inf)


def _from_here_on(values: Array) -> Array:
    return np.cumsum(values[::-1], axis=0)[::-1]


class ProductLimit:
    """The curves of one group, whose rows all count. `cause` is 0 for a censored time.

    Attributes
    ----------
    times : ndarray
        Those of the events, and the last follow-up.
    """

    def __init__(self, time: Array, cause: Array, entry: Array | None, mass: Array, causes: int) -> None:
        marked, ones = cause > 0, np.ones(len(time))
        marked[time.argmax()] = True
        self._sets = RiskSets(time, marked, entry, None, ones, ones, efron=False)
        self._risks, self._causes = self._sets.risks(np.zeros(len(time))), causes
        self._cause, self.mass = cause[self._sets.failed], mass
        self.times = time[self._sets.examples]
        self.steps = self.steps_under(mass)

    def steps_under(self, mass: Array) -> Steps:
        """The estimates if the rows had this mass, which may be zero."""
        sets, states, count = self._sets, self._causes + 1, len(self.times)
        at_risk, rows = self._risks.over_rows(np.column_stack([mass, mass > 0])).T
        own = mass[sets.failed]
        failures = np.bincount(sets.slot * states + self._cause, own, count * states).reshape(count, states)[
            :, 1:
        ]
        hazards = _ratio(failures, at_risk[:, None])
        # Rows are counted, since two sums of the same weights may differ by rounding.
        all_fail = (np.bincount(sets.slot, (own > 0) & (self._cause > 0)) == rows) & (rows > 0)
        surviving = np.where(all_fail, 0, np.maximum(1 - hazards.sum(axis=1), 0))
        curves = np.zeros((count + 1, states))
        curves[:, SURVIVAL] = np.append(1, np.cumprod(surviving))
        np.cumsum(curves[:-1, [SURVIVAL]] * hazards, axis=0, out=curves[1:, 1:])
        if not curves[-1, SURVIVAL]:
            ended = curves[:, SURVIVAL] == 0
            curves[ended] /= curves[-1].sum()  # so that a sole cause reaches exactly 1
        return Steps(at_risk, failures, surviving, curves)

    def places(self, times: Array) -> Array:
        """The row of `Steps.curves` that holds at each time."""
        return self.times.searchsorted(with_slack(times, self.times), "right")

    def heights(self, places: Array) -> Array:
        """The (steps, places) coefficients that pick out the height of a curve."""
        coefficients = np.zeros((len(self.times) + 1, len(places)))
        coefficients[places, np.arange(len(places))] = 1
        return coefficients

    def areas(self, ends: Array) -> Array:
        """The (steps, ends) coefficients that give the area under a curve, from time zero."""
        return np.diff(np.minimum(np.concatenate([[0], self.times, [np.inf]])[:, None], ends), axis=0)

    def influence(self, coefficients: Array, state: int) -> Array:
        """The derivative of `curves[:, state] @ coefficients` in the mass of each row."""
        sets, (at_risk, failures, surviving, curves) = self._sets, self.steps
        curve, at_risk = curves[1:, [state]], at_risk[:, None]
        later = _from_here_on(coefficients[1:] * curve)
        own: Array | float = 0.0  # the derivative in the hazard of this cause, beyond that in every hazard
        if state != SURVIVAL:
            weight = _from_here_on(coefficients[1:])
            later -= weight * curve
            own = weight * (curves[:-1, [SURVIVAL]] / at_risk)
        # Where all at risk fail, no change of mass moves the total hazard.
        every = later * _ratio(-1 / at_risk, surviving[:, None])
        expected = every * (1 - surviving[:, None])
        if state != SURVIVAL:
            expected += own * (failures[:, [state - 1]] / at_risk)
        values = self._risks.over_times(-expected)
        observed = every[sets.slot] * (self._cause > 0)[:, None]
        if isinstance(own, np.ndarray):
            observed += own[sets.slot] * (self._cause == state)[:, None]
        values[sets.failed] += observed
        values[:, ((curve > 0) & (curve < 1))[:, 0] @ coefficients[1:] == 0] = 0  # there it is rounding
        return values
