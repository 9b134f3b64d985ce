"""The estimators of Kaplan and Meier (1958) and of Aalen and Johansen (1978), with their influence values.

At each time tⱼ of an event, hⱼₖ is the share of the mass Yⱼ at risk that fails of cause k, and hⱼ = Σₖhⱼₖ. Then

    Sⱼ = Sⱼ₋₁(1 − hⱼ)   and   Fⱼₖ = Fⱼ₋₁,ₖ + Sⱼ₋₁hⱼₖ.

The derivative of hⱼₖ in the mass of row i is (dNᵢⱼₖ − Yᵢⱼhⱼₖ)/Yⱼ, so the influence of any weighted sum along
a curve takes one running sum over the times and one over the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.models.survival.follow_up import with_slack
from esteq.models.survival.risk_sets import span_totals, spans_at_risk

SURVIVAL = 0  # the state of having had no event; the causes are the states from 1


class Steps(NamedTuple):
    """The estimates at each time of an event."""

    at_risk: Array
    failures: Array  # (causes, times)
    surviving: Array  # 1 − h
    curves: Array  # (states, times + 1): the probability of each state, from the start


def _ratio(top: Array, bottom: Array) -> Array:
    """Zero where `bottom` is, as `top` then is too."""
    return top / np.where(bottom > 0, bottom, np.inf)


def _from_here_on(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]


class ProductLimit:
    """The curves of one group, whose rows all count. `cause` is 0 for a censored time.

    Attributes
    ----------
    times : ndarray
        Those of the events, and the last follow-up.
    """

    def __init__(self, time: Array, cause: Array, entry: Array | None, mass: Array, causes: int) -> None:
        failed = cause > 0
        marked = np.append(np.flatnonzero(failed), time.argmax())
        start, stop = spans_at_risk(time, marked, entry, None)
        self.times = np.empty(stop[marked[-1]])
        self.times[stop[marked] - 1] = time[marked]
        self._start, self._shape = start if start.any() else None, (causes + 1, len(self.times) + 1)
        self._exit = cause * self._shape[1] + stop  # how and when each row leaves, as a place in that shape
        # Survivors are added up, as those at risk less those who fail could be mere rounding.
        self._survivors = span_totals(start, stop - failed, len(self.times))
        self.mass, self.steps = mass, self.steps_under(mass)

    def steps_under(self, mass: Array) -> Steps:
        """The estimates if the rows had this mass, which may be zero."""
        curves = np.zeros(self._shape)
        failures = np.bincount(self._exit, mass, curves.size).reshape(self._shape)[1:, 1:]
        at_risk = (survivors := self._survivors(mass)) + failures.sum(axis=0)
        surviving = _ratio(survivors, at_risk) + (at_risk == 0)
        curves[SURVIVAL] = np.append(1, np.cumprod(surviving))
        curves[1:, 1:] = np.cumsum(curves[SURVIVAL, :-1] * _ratio(failures, at_risk), axis=1)
        if not curves[SURVIVAL, -1]:
            curves[:, curves[SURVIVAL] == 0] /= curves[:, -1].sum()  # so that a sole cause reaches exactly 1
        return Steps(at_risk, failures, surviving, curves)

    def places(self, times: Array) -> Array:
        """The column of `Steps.curves` that holds at each time."""
        return self.times.searchsorted(with_slack(times, self.times), "right")

    def heights(self, places: Array) -> Array:
        """The (places, steps) coefficients that pick out the height of a curve."""
        coefficients = np.zeros((len(places), self._shape[1]))
        coefficients[np.arange(len(places)), places] = 1
        return coefficients

    def areas(self, ends: Array) -> Array:
        """The (ends, steps) coefficients that give the area under a curve, from time zero."""
        return np.diff(np.minimum(np.concatenate([[0], self.times, [np.inf]]), ends[:, None]))

    def influence(self, coefficients: Array, state: int) -> Iterator[Array | float]:
        """For each row of `coefficients @ curves[state]`, its derivative in the mass of each row of the data."""
        at_risk, failures, surviving, curves = self.steps
        curve, share = curves[state, 1:], 1 / at_risk
        # Where all at risk fail, no change of mass moves the total hazard.
        per_survivor = _ratio(share, surviving)
        for weights in coefficients[:, 1:]:
            if not weights[(curve > 0) & (curve < 1)].any():
                yield 0.0
                continue
            later = _from_here_on(weights * curve)
            jumps, expected = np.zeros(self._shape), np.zeros(self._shape[1])  # the terms in dN, and in Yh
            if state != SURVIVAL:
                weight = _from_here_on(weights)
                later = later - weight * curve
                jumps[state, 1:] = own = weight * curves[SURVIVAL, :-1] * share
                expected[1:] = own * failures[state - 1] * share
            jumps[1:, 1:] -= (every := later * per_survivor)
            expected[1:] -= every * (1 - surviving)
            expected = expected.cumsum()
            values = (jumps - expected).take(self._exit)
            yield values if self._start is None else values + expected.take(self._start)
