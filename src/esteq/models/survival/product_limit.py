"""The estimators of Kaplan and Meier (1958) and of Aalen and Johansen (1978), with their influence values.

At each time tⱼ of an event, hⱼₖ is the share of the mass Yⱼ at risk that fails of cause k, and hⱼ = Σₖhⱼₖ. Then

    Sⱼ = Sⱼ₋₁(1 − hⱼ)   and   Fⱼₖ = Fⱼ₋₁,ₖ + Sⱼ₋₁hⱼₖ.

The derivative of hⱼₖ in the mass of row i is (dNᵢⱼₖ − Yᵢⱼhⱼₖ)/Yⱼ, so the influence of any weighted sum along
a curve takes one running sum over the times and one over the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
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
        self._start, self._enters_late = start, start.any()
        self._shape = causes + 1, len(self.times) + 1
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

    def _terms(self, state: int, weight: Array | float, later: Array | float) -> tuple[Array, Array]:
        """The influence on a weighted sum of a curve: its terms in dN by cause and time, and those in Yh cumulated.

        At each time, `weight` is the sum of the weights from there on, and `later` that of them times the curve.
        """
        at_risk, failures, surviving, curves = self.steps
        jumps, expected = np.zeros(self._shape), np.zeros(self._shape[1])
        if state != SURVIVAL:
            later = later - weight * curves[state, 1:]
            jumps[state, 1:] = own = weight * curves[SURVIVAL, :-1] / at_risk
            expected[1:] = own * failures[state - 1] / at_risk
        every = later * self._per_survivor
        jumps[1:, 1:] -= every
        expected[1:] -= every * (1 - surviving)
        return jumps, expected.cumsum()

    @cached_property
    def _per_survivor(self) -> Array:
        """Zero where all at risk fail, as no change of mass then moves the total hazard."""
        return _ratio(1 / self.steps.at_risk, self.steps.surviving)

    def _of_rows(self, jumps: Array, expected: Array) -> Array:
        values = (jumps - expected).take(self._exit)
        return values + expected.take(self._start) if self._enters_late else values

    def influence(self, coefficients: Array, state: int) -> Iterator[Array | float]:
        """For each row of `coefficients @ curves[state]`, its derivative in the mass of each row of the data."""
        curve = self.steps.curves[state, 1:]
        for weights in coefficients[:, 1:]:
            if weights[(curve > 0) & (curve < 1)].any():
                weight = 0.0 if state == SURVIVAL else _from_here_on(weights)
                yield self._of_rows(*self._terms(state, weight, _from_here_on(weights * curve)))
            else:
                yield 0.0

    def variances(self, state: int, squares: Array) -> Array:
        """At every step of a curve, Σ squares × influence²: Greenwood's formula, for any weights, entry and cause.

        A row's influence on the height H is a + bH. Both parts are settled once the row has left; while it is at
        risk, they are what is expected since it entered.
        """
        curve, steps = self.steps.curves[state, 1:], len(self.times)
        stop, terms = self._exit % self._shape[1], [self._terms(state, 1, 0), self._terms(state, 0, 1)]
        staying = span_totals(self._start, np.maximum(stop - 1, self._start), steps)
        settled, at_entry = [self._of_rows(*x) for x in terms], [x[1].take(self._start) for x in terms]

        def left(values: Array) -> Array:
            return np.bincount(stop, squares * values, steps + 1)[1:].cumsum()

        def total_square(total: Callable[[Array], Array], a: Array, b: Array) -> Array:
            return total(a * a) + curve * (2 * total(a * b) + curve * total(b * b))

        expected = terms[0][1][1:] + curve * terms[1][1][1:]
        variances = total_square(left, *settled) + expected**2 * staying(squares)
        if self._enters_late:
            a, b = at_entry
            variances += total_square(lambda values: staying(squares * values), a, b)
            variances -= 2 * expected * (staying(squares * a) + curve * staying(squares * b))
        return np.where((curve > 0) & (curve < 1), np.maximum(variances, 0), 0)
