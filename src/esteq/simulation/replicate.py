"""One replicate: generate data, estimate, and keep the few numbers that the summary needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.params import Layout, Part
from esteq.errors import EsteqError, InputError
from esteq.results.estimate import Estimate
from esteq.results.hypotheses.distributions import critical
from esteq.results.selection import in_order

FAILURES = (EsteqError, np.linalg.LinAlgError)  # what a bad draw can cause; anything else is a bug to show


class Fault(NamedTuple):
    error: str
    message: str


class Result(NamedTuple):
    """One method in one replicate."""

    rows: Array  # the estimates, errors, lower limits and upper limits, with NaN for what is missing
    offers_errors: bool
    names: tuple[str, ...] = ()
    covariance: str = ""
    fault: Fault | None = None


# A result for each key of the estimator's dict and each position in cov=; or what the estimator raised.
Outcome = dict[tuple[str, int], Result] | Fault


def drawn(generate: Callable[[np.random.Generator], Any], seed: int, replicate: int) -> tuple[Any, ...]:
    """The estimator's arguments in one replicate, from a random stream of its own."""
    data = generate(np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replicate,))))
    return data if isinstance(data, tuple) else (data,)


def _keys_in(result: Estimate, part: Part) -> Sequence[str]:
    """What selects the estimates for one part of `truth`. A Series under a key goes by label, if they have labels."""
    if not part.path:
        return part.labels or ()
    for form in ("{}[{}]", "{}.{}"):  # the second is a stack's
        names = [form.format(part.key, label) for label in part.labels or ()]
        if not set(names).isdisjoint(result.names):
            return names
    return [part.key]


@dataclass(frozen=True)
class Experiment:
    generate: Callable[[np.random.Generator], Any]
    estimator: Callable[..., Any]
    truth: Layout
    covariances: Sequence[str | Covariance]
    level: float
    seed: int

    def __call__(self, replicate: int) -> Outcome:
        try:
            return self._run(replicate)
        except Exception as error:
            error.add_note(f"In replicate {replicate} of the simulation with seed {self.seed}.")
            raise

    def _run(self, replicate: int) -> Outcome:
        data = drawn(self.generate, self.seed, replicate)
        try:
            returned = self.estimator(*data)
        except FAILURES as error:
            return Fault(type(error).__name__, str(error))
        return {
            (str(key), place): self._result(value, cov)
            for key, value in (returned.items() if isinstance(returned, Mapping) else [("", returned)])
            for place, cov in enumerate(self.covariances or [None])
        }

    def _result(self, value: Any, cov: str | Covariance | None) -> Result:
        if cov is not None and not isinstance(value, Estimate):
            raise InputError(
                "cov= needs the estimator to return a fit, or an estimate made from one. For plain numbers, return "
                "a dict with an entry for each method."
            )
        rows = np.full((4, self.truth.size), np.nan)
        if not isinstance(value, Estimate):
            return self._plain(value, rows)
        names: tuple[str, ...] = ()
        try:
            places = self._places(value)
            rows[0], names = value.params[places], tuple(value.names[place] for place in places)
            value = value if cov is None else value.with_cov(cov)
            rows[1], rows[2:] = value.se[places], value.conf_int(self.level)[places].T
        except FAILURES as error:
            return Result(rows, True, names, fault=Fault(type(error).__name__, str(error)))
        fault = Fault("CovarianceError", value._why_unknown) if np.isnan(rows[1]).any() else None
        return Result(rows, True, names, value._variance.label, fault)

    @cached_property
    def _keys(self) -> list[str]:
        """The names in `truth`, if it has any."""
        return [key for part in self.truth.parts for key in ([part.key] if part.path else part.labels or ())]

    def _places(self, result: Estimate) -> list[int]:
        keys = [key for part in self.truth.parts for key in _keys_in(result, part)]
        named = [place for key in keys for place in result._places(key)]
        places = named or list(range(len(result.params)))
        if len(places) != self.truth.size:
            raise InputError(
                f"truth has {self.truth.size} values, for {len(places)} estimates. Give one for each, or a "
                "dict by name for those of interest."
            )
        return places

    def _plain(self, value: Any, rows: Array) -> Result:
        paired = isinstance(value, tuple)
        given = [
            in_order(part, self._keys, "What the estimator returns")
            for part in (value if paired else [value])
        ]
        try:
            parts = np.array(given, float)
        except (TypeError, ValueError):
            parts = np.empty(0)
        if len(parts) != 1 + paired or parts[0].size != self.truth.size or value is None:
            raise InputError(
                f"The estimator must return a fit, an array of {self.truth.size} estimates to match truth, a "
                f"tuple (estimates, errors), or a dict of those; got {type(value).__name__}."
            )
        rows[: len(parts)] = np.where(np.isfinite(parts), parts, np.nan).reshape(len(parts), -1)
        if paired:
            rows[2:] = rows[0] + np.outer([-1, 1], critical(1 - self.level, np.array([np.inf])) * rows[1])
        fault = None if np.isfinite(parts).all() else Fault("NaN", "A returned value is not finite.")
        return Result(rows, paired, fault=fault)
