"""One replicate: generate data, estimate, and keep the few numbers that the summary needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.errors import CovarianceError, EsteqError, InputError
from esteq.inputs.params import Layout
from esteq.results.distributions import critical
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit

FAILURES = (EsteqError, np.linalg.LinAlgError)  # what a bad draw can cause; anything else is a bug to show


class Failure(NamedTuple):
    """A replicate that gave no interval. `method` is None where the estimator itself raised."""

    replicate: int
    method: str | None
    error: str
    message: str


class Outcome(NamedTuple):
    """For each method, four rows: estimate, error, lower and upper limit. What is missing is NaN."""

    methods: dict[str, Array]
    failures: list[Failure]
    names: tuple[str, ...] | None = None
    label: str = ""  # of the fit's own covariance
    bare: tuple[str, ...] = ()  # the methods that offer no errors


def stream(seed: int, replicate: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replicate,)))


class _Misuse(InputError):
    """A fault in the call, which no other draw would mend."""


@dataclass(frozen=True)
class Experiment:
    generate: Callable[[np.random.Generator], Any]
    estimator: Callable[..., Any]
    truth: Layout
    covariances: Sequence[str | Covariance]
    level: float
    seed: int

    def data(self, replicate: int) -> tuple[Any, ...]:
        data = self.generate(stream(self.seed, replicate))
        return data if isinstance(data, tuple) else (data,)

    def __call__(self, replicate: int) -> Outcome:
        try:
            return self._run(replicate)
        except Exception as error:
            error.add_note(f"In replicate {replicate} of the simulation with seed {self.seed}.")
            raise

    def _run(self, replicate: int) -> Outcome:
        data = self.data(replicate)
        try:
            returned = self.estimator(*data)
        except FAILURES as error:
            return Outcome({}, [Failure(replicate, None, type(error).__name__, str(error))])
        methods, failures, names, bare = {}, [], None, []
        for key, result in returned.items() if isinstance(returned, Mapping) else [(None, returned)]:
            for place, cov in enumerate(self.covariances or [None]):
                label = self._label(key, place)
                rows = methods[label] = np.full((4, self.truth.size), np.nan)
                bare += [] if isinstance(result, Estimate | tuple) else [label]
                try:
                    names = self._fill(rows, result, cov) or names
                except _Misuse:
                    raise
                except FAILURES as error:
                    failures.append(Failure(replicate, label, type(error).__name__, str(error)))
        own = getattr(returned._errors, "label", "") if isinstance(returned, Estimate) else ""
        return Outcome(methods, failures, names, own, tuple(bare))

    def _label(self, key: Any, place: int) -> str:
        if not self.covariances:
            return "" if key is None else str(key)
        labels = [cov if isinstance(cov, str) else type(cov).__name__ for cov in self.covariances]
        label = labels[place] + f" {place + 1}" * (labels.count(labels[place]) > 1)
        return label if key is None else f"{key}, {label}"

    def _fill(self, rows: Array, result: Any, cov: str | Covariance | None) -> tuple[str, ...] | None:
        """Write a result into `rows`, estimates first, so that they are kept if the errors are refused."""
        if cov is not None and not isinstance(result, Fit):
            raise _Misuse(
                "cov= needs the estimator to return a fit. For anything else, return a dict with an entry "
                "for each covariance: {'HC3': fit.with_cov('HC3').transform(f), ...}."
            )
        if not isinstance(result, Estimate):
            self._fill_plain(rows, result)
            return None
        places = self._places(result)
        rows[0] = result.params[places]
        result = result if cov is None else result.with_cov(cov)  # type: ignore[attr-defined]
        rows[1], rows[2:] = result.se[places], result.conf_int(self.level)[places].T
        if np.isnan(rows[1]).any():
            raise CovarianceError("The covariance gave no error for some of the parameters.")
        return tuple(result.names[place] for place in places)

    def _places(self, result: Estimate) -> list[int]:
        keys = [key for part in self.truth.parts for key in ([part.key] if part.path else part.labels or ())]
        places = [place for key in keys for place in result._places(key)] or list(range(len(result.params)))
        if len(places) != self.truth.size:
            raise InputError(
                f"truth has {self.truth.size} values, for {len(places)} estimates. Give one for each, or a "
                "dict by name for those of interest."
            )
        return places

    def _fill_plain(self, rows: Array, result: Any) -> None:
        try:
            parts = np.array(result if isinstance(result, tuple) else [result], float)
        except (TypeError, ValueError):
            parts = np.empty(0)
        if len(parts) != 1 + isinstance(result, tuple) or parts[0].size != self.truth.size or result is None:
            raise _Misuse(
                f"The estimator must return a fit, an array of {self.truth.size} estimates to match truth, a "
                f"tuple (estimates, errors), or a dict of those; got {type(result).__name__}."
            )
        parts = parts.reshape(len(parts), -1)
        rows[: len(parts)] = np.where(np.isfinite(parts), parts, np.nan)
        rows[2:] = rows[0] + np.outer([-1, 1], critical(1 - self.level, np.array([np.inf])) * rows[1])
        if not np.isfinite(parts).all():
            raise EsteqError("The estimator returned a value that is not finite.")
