"""The groups of rows over which a regression's predictions are averaged, and the error of having drawn them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.stack import stack
from esteq.cov.choose import choose
from esteq.errors import CovarianceError, InputError
from esteq.linalg.matrices import dense
from esteq.models.inputs.grouping import Grouping, indicators
from esteq.models.inputs.keyword_columns import headed
from esteq.models.inputs.sample import Sample
from esteq.results.calls import Call
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.results.kinds.sampled import sampled_of


def sizes_of(sample: Sample) -> Any:
    """How many outcomes each row holds: its binomial trials, if it has any. A mean is over those."""
    trials = sample.columns.get("trials")
    return 1.0 if trials is None else np.where(sample.mass > 0, trials, 0.0)


def spans(sizes: Any) -> Any:
    """What to divide each row by, for it to count `sizes` times."""
    with np.errstate(divide="ignore"):
        return 1 / sizes


@dataclass(frozen=True, eq=False)
class Averaging:
    sample: Sample
    groups: Grouping

    @classmethod
    def of(cls, sample: Sample, by: Any) -> Averaging:
        groups = Grouping.of(sample, {name: _column(sample, x) for name, x in headed(by, "group").items()})
        groups.require_counted(sample.counts)
        return cls(sample, groups)

    def shares(self) -> Iterator[tuple[str, Any]]:
        """Each group's name, and what to divide each row by so that a mean over all rows is the group's."""
        sizes = sizes_of(self.sample)
        if self.groups.size == 1 and not np.ndim(sizes):
            yield self.groups.names[0], 1.0
            return
        mass = self.sample.mass
        for code, name in enumerate(self.groups.names):
            inside = (self.groups.codes == code) * sizes
            yield name, spans(inside) * (mass @ inside / mass.sum())

    def with_sampling_error(self, fit: Any, means: Estimate, by_row: Sequence[Array]) -> Estimate:
        """Means of `by_row` in each group, whose error so far is that of the coefficients alone.

        To first order the whole error is that plus the error of a plain mean, and `stack` has their covariance.
        """
        if means._origin is None or fit._covariance.model_based:
            raise CovarianceError(
                "unconditional=True needs a sandwich or resampling covariance, and a model without absorbed effects."
            )
        counted = self.sample.mass > 0
        members = indicators(self.groups.codes, self.groups.size) * np.reshape(sizes_of(self.sample), (-1, 1))
        values = np.where(counted[:, None], np.column_stack(by_row), 0)
        problem = self.sample.pose(_means_in_groups, (values, members), means._point)
        # The plain means have the model's rows, so that those it dropped stay in a design, and a call for pickles.
        sampled = sampled_of(fit)
        options = {"init": means._point, "weights": self.sample.weights, "freq": self.sample.freq}
        plain = Fit(problem.solve(), problem.layout, choose(None), withhold=False)._replace(
            _sampled=replace(sampled, resolver=None),
            _call=Call.of("fit", [_means_in_groups, values, members], options),
        )
        rows = np.arange(sampled.given.n)
        both = stack(
            {"model": means, "rows": plain}, units={"model": rows, "rows": rows}, cov=fit._covariance
        )
        return both.transform(
            lambda t: t["model"] + t["rows"] - plain.params, names=means.names, scale="identity"
        )


def _means_in_groups(values: Array, members: Array, means: Array) -> Array:
    rows = members[:, None, :] * (values[:, :, None] - means.reshape(values.shape[1], -1))
    return rows.reshape(len(values), -1)


def _column(sample: Sample, column: Any) -> Any:
    """A column of labels on the rows used. Without a formula, a name is that of a column of X."""
    if sample.source is not None or not isinstance(column, str):
        return sample.selection.align(column, "by", labels=True)
    if column not in sample.names:
        raise InputError(f"by={column!r} is no column of X. Pass its values.")
    return dense(sample.X[:, [sample.names.index(column)]])[:, 0]
