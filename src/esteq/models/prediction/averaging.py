"""The groups of rows over which a regression's predictions are averaged, and the error of having drawn them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.stack import stack
from esteq.cov.choose import choose
from esteq.errors import CovarianceError, InputError
from esteq.limits import require_memory
from esteq.linalg.matrices import across, dense
from esteq.models.columns import take_each
from esteq.models.inputs.grouping import Grouping, indicators
from esteq.models.inputs.keyword_columns import headed
from esteq.models.inputs.sample import Sample
from esteq.results.calls import Call
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.results.kinds.sampled import sampled_of


@dataclass(frozen=True, eq=False)
class Averaging:
    sample: Sample
    groups: Grouping

    @classmethod
    def of(cls, sample: Sample, by: Any = None) -> Averaging:
        groups = Grouping.of(sample, {name: _column(sample, x) for name, x in headed(by, "group").items()})
        if by is not None:
            groups.require_counted(sample.counts)
        return cls(sample, groups)

    @cached_property
    def _trials(self) -> Array:
        """How many outcomes each row holds. A mean is over those."""
        return np.where(self.sample.mass > 0, self.sample.columns.get("trials", 1.0), 0.0)

    def weighted(self, values: Any) -> Array:
        """Each row's value times its weight. A row that does not count has 0, whatever its value."""
        return np.where(self._trials > 0, values, 0.0) * (self.sample.mass * self._trials)

    def totals(self, values: Any) -> Array:
        """(groups, 1): the weighted sum of the values in each group."""
        return np.bincount(self.groups.codes, self.weighted(values), self.groups.size)[:, None]

    def totals_times(self, values: Array, X: Any) -> Array:
        """(groups, columns): the same for the values times each column of X."""
        values, X, codes = take_each(self.sample.counted, self.weighted(values), X, self.groups.codes)
        if self.groups.size == 1:
            return across(X, values)[None]
        from scipy.sparse import csc_array

        return dense(
            csc_array((values, codes, np.arange(len(codes) + 1)), (self.groups.size, len(codes))) @ X
        )

    def by_row(self, values: Array) -> Array:
        """(groups, rows): each row's term in `totals`."""
        return indicators(self.groups.codes, self.groups.size).T * self.weighted(values)

    def with_sampling_error(self, fit: Any, means: Estimate, by_row: Sequence[Array]) -> Estimate:
        """Means of `by_row` in each group, whose error so far is that of the coefficients alone.

        To first order the whole error is that plus the error of a plain mean, and `stack` has their covariance.
        """
        if means._origin is None or fit._covariance.model_based:
            raise CovarianceError(
                "unconditional=True needs a sandwich or resampling covariance, under which these averages have errors."
            )
        require_memory(
            self.sample.rows.n * len(means.params), "The unconditional errors", "Use fewer groups."
        )
        members = indicators(self.groups.codes, self.groups.size) * self._trials[:, None]
        values = np.where(self._trials[:, None] > 0, np.column_stack(by_row), 0)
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


def _means_in_groups(values: Array, members: Array, means: Array) -> tuple[Array, ...]:
    belongs = np.sign(members)
    return tuple(
        members * (values[:, place] - belongs @ own)[:, None]
        for place, own in enumerate(means.reshape(values.shape[1], -1))
    )


def _column(sample: Sample, column: Any) -> Any:
    """A column of labels on the rows used. Without a formula, a name is that of a column of X."""
    if sample.source is not None or not isinstance(column, str):
        return sample.selection.align(column, "by", labels=True)
    if column not in sample.names:
        raise InputError(f"by={column!r} is no column of X. Pass its values.")
    return dense(sample.X[:, [sample.names.index(column)]])[:, 0]
