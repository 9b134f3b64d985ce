"""What the replicates say: bias, errors and coverage, each with its Monte Carlo error."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from esteq._types import Array
from esteq.data.arrays import read_only
from esteq.results.calls import dumps
from esteq.results.display import numbers
from esteq.results.display.sheet import MOST_ROWS, Displayed, Sheet, shown_rows
from esteq.results.frozen import Frozen
from esteq.results.migrations import loads
from esteq.simulation.replicate import Experiment, Fault, Outcome, Result, drawn

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_COLUMNS = "bias bias_mcse sd sd_mcse se se_mcse rmse coverage coverage_mcse failed"
_INDENT = "\N{NO-BREAK SPACE}" * 2


class Failure(NamedTuple):
    """A replicate that gave no answer. `method` is None where the estimator itself raised."""

    replicate: int
    method: str | None
    error: str
    message: str


class Simulation(Frozen, Displayed, kind="Simulation"):
    """What `simulate` returns. Each summary is an array with a row per method and a column per parameter.

    A summary leaves out the replicates that failed for its method and parameter.

    Attributes
    ----------
    methods, names : tuple of str
        The covariances or estimators that were compared, and the parameters.
    truth : ndarray
    bias, sd, rmse : ndarray
        The mean error, the standard deviation and the root mean squared error of the estimates.
    se : ndarray
        The root mean square of the estimated standard errors, which should match `sd`.
    coverage : ndarray
        The share of intervals that hold the truth.
    bias_mcse, sd_mcse, se_mcse, coverage_mcse : ndarray
        Their Monte Carlo standard errors.
    failed : ndarray
        The number of replicates that failed.
    failures : tuple
        Each has the fields `replicate`, `method`, `error` and `message`.
    estimates, errors, lower, upper : ndarray of shape (reps, methods, parameters)
        Every replicate, with NaN for a failure.
    reps, level, seed
    """

    def __init__(self, experiment: Experiment, truth: Array, outcomes: Sequence[Outcome]) -> None:
        self._generate: Callable[..., Any] | bytes = experiment.generate
        self.reps, self.level, self.seed = len(outcomes), experiment.level, experiment.seed
        self.truth = read_only(truth)
        results = [outcome for outcome in outcomes if isinstance(outcome, dict)]
        labels = _labels(experiment, results)
        self.methods = tuple(labels.values())
        named = (result.names for outcome in results for result in outcome.values() if result.names)
        self.names = next(named, ()) or experiment.truth.names()
        self.failures = tuple(_failures(outcomes, labels))

        table = np.full((4, self.reps, len(labels), len(truth)), np.nan)
        offers_errors, places = np.zeros((len(labels), 1), bool), {key: i for i, key in enumerate(labels)}
        for replicate, outcome in enumerate(outcomes):
            for key, result in outcome.items() if isinstance(outcome, dict) else ():
                table[:, replicate, places[key]] = result.rows
                offers_errors[places[key]] |= result.offers_errors
        self.estimates, self.errors, self.lower, self.upper = map(read_only, table)

        has_errors = np.isfinite(self.errors)
        self.failed = read_only((np.isnan(self.estimates) | (offers_errors & ~has_errors)).sum(axis=0))
        used = np.isfinite(self.estimates) & (has_errors | ~has_errors.any(axis=0))
        with np.errstate(invalid="ignore", divide="ignore"):
            count = used.sum(axis=0)

            def mean(values: Array) -> tuple[Array, Array]:
                """A mean over the replicates used, and its standard error."""
                centre = np.where(used, values, 0).sum(axis=0) / count
                squares = np.where(used, (values - centre) ** 2, 0).sum(axis=0)
                return read_only(centre), read_only(np.sqrt(squares / (count * (count - 1))))

            def root_mean(squares: Array) -> tuple[Array, Array]:
                centre, error = mean(squares)
                return read_only(np.sqrt(centre)), read_only(error / (2 * np.sqrt(centre)))

            misses = self.estimates - truth
            self.bias, self.bias_mcse = mean(misses)
            self.sd, self.sd_mcse = root_mean((misses - self.bias) ** 2 * count / (count - 1))
            self.se, self.se_mcse = root_mean(self.errors**2)
            self.rmse = root_mean(misses**2)[0]
            covers = (self.lower <= truth) & (truth <= self.upper)
            self.coverage, self.coverage_mcse = mean(np.where(has_errors, covers, np.nan))

    def data(self, replicate: int) -> tuple[Any, ...]:
        """The estimator's arguments in one replicate, generated again: for looking into a failure."""
        generate = loads(self._generate) if isinstance(self._generate, bytes) else self._generate
        return drawn(generate, self.seed, range(self.reps)[replicate])

    def _plain(self) -> dict[str, Any]:
        """`generate` stays packed until `data` needs it, so the figures load wherever its module is absent."""
        generate = self._generate if isinstance(self._generate, bytes) else dumps(self._generate)
        return self._stored() | {"failures": tuple(map(tuple, self.failures)), "_generate": generate}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        return cls._of(**plain | {"failures": tuple(map(Failure._make, plain["failures"]))})

    def to_frame(self) -> pd.DataFrame:
        """A pandas frame of the summaries, indexed by parameter and method."""
        import pandas as pd

        index = pd.MultiIndex.from_product([self.names, self.methods], names=["parameter", "method"])
        columns = {name: getattr(self, name).T.ravel() for name in _COLUMNS.split()}
        return pd.DataFrame({"truth": np.repeat(self.truth, len(self.methods)), **columns}, index)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each coverage with its 95% Monte Carlo interval, against the nominal level."""
        from esteq.simulation.plot import coverage

        return coverage(self, ax)

    def _rows(self, parameter: int) -> list[dict[str, str]]:
        """One row, or a heading and a row for each method."""
        heading = {"": self.names[parameter], "Truth": numbers.plain(self.truth[parameter])}
        if len(self.methods) == 1:
            return [heading | self._figures((0, parameter))]
        return [
            heading,
            *({"": _INDENT + m} | self._figures((i, parameter)) for i, m in enumerate(self.methods)),
        ]

    def _figures(self, cell: tuple[int, int]) -> dict[str, str]:
        bias, sd, se, coverage = self.bias[cell], self.sd[cell], self.se[cell], 100 * self.coverage[cell]
        known = np.isfinite(self.se_mcse[cell])
        return {
            "Bias": _with_error(bias, self.bias_mcse[cell]),
            "SD": _with_error(sd, self.sd_mcse[cell]),
            "SE": numbers.measured(se, self.sd_mcse[cell], digits=2, places=0)[0],
            "SE/SD": f"{se / sd:.2f}" if known and sd else "",
            "Coverage %": f"{coverage:.1f} ({100 * self.coverage_mcse[cell]:.1f})" if known else "",
            "Failed": f"{self.failed[cell]:,}",
        }

    def _facts(self) -> list[tuple[str, str]]:
        facts = [("Replicates", f"{self.reps:,}, from seed {self.seed}")]
        if np.isfinite(self.se).any():
            method = f", {self.methods[0]}" if len(self.methods) == 1 and self.methods[0] else ""
            facts.append(("Intervals", f"{100 * self.level:g}%{method}"))
        kinds = Counter((failure.method, failure.error) for failure in self.failures)
        for (label, error), times in kinds.most_common(6):
            first = next(f for f in self.failures if (f.method, f.error) == (label, error))
            text = (
                f"{times:,} × {error}{f' in {label}' if label else ''}; first in replicate {first.replicate}"
            )
            facts.append(("Failures", f"{text}: {textwrap.shorten(first.message, 320, placeholder=' ...')}"))
        return facts

    def _sheet(self) -> Sheet:
        places = shown_rows(len(self.names), max(6, MOST_ROWS // len(self.methods)))
        rows = [row for place in places for row in ([{"": "..."}] if place is None else self._rows(place))]
        header = [key for key in ["", "Truth", *self._figures((0, 0))] if any(row.get(key) for row in rows)]
        se = "; SE is the root mean square of their estimated errors" if "SE" in header else ""
        notes = [f"SD is the spread of the estimates{se}. Monte Carlo errors are in parentheses."]
        if self.failed.any():
            notes.append("Failed replicates are left out, which can flatter a figure.")
        if None in places:
            notes.append("Some rows are not shown; .to_frame() has them all.")
        table = [[row.get(column, "") for column in header] for row in rows]
        return Sheet("Simulation", header, table, self._facts(), notes)


def _labels(experiment: Experiment, results: list[dict[Any, Result]]) -> dict[Any, str]:
    """A distinct name for each method: the estimator's key, the covariance, or both."""
    seen: dict[Any, str] = {}
    for outcome in results:
        seen |= {key: seen.get(key) or result.covariance for key, result in outcome.items()}
    labels: dict[Any, str] = {}
    for (key, place), covariance in seen.items():
        if experiment.covariances:
            asked = experiment.covariances[place]
            covariance = asked if isinstance(asked, str) else covariance or type(asked).__name__
        label = f"{key}, {covariance}" if key and experiment.covariances else key or covariance
        labels[key, place] = f"{label} ({place + 1})" if label in labels.values() else label
    return labels


def _failures(outcomes: Sequence[Outcome], labels: dict[Any, str]) -> Iterator[Failure]:
    for replicate, outcome in enumerate(outcomes):
        if isinstance(outcome, Fault):
            yield Failure(replicate, None, *outcome)
        else:
            yield from (Failure(replicate, labels[key], *r.fault) for key, r in outcome.items() if r.fault)


def _with_error(value: float, error: float) -> str:
    return (
        "{} ({})".format(*numbers.measured(value, error, digits=2, places=0))
        if error > 0
        else numbers.plain(value)
    )
