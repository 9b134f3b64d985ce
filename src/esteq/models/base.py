"""What the result of every built-in model adds to a `Fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.same_data import note_built
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.data.arrays import as_data, as_vector, read_only
from esteq.data.params import Layout
from esteq.models.inputs.over_rows import summed
from esteq.models.inputs.sample import Sample
from esteq.results.calls import Call
from esteq.results.fit import Fit
from esteq.solve.root import Root


class ModelFit(Fit):
    """A fit that shows its ψ and data, to be stacked with other equations.

    Attributes
    ----------
    psi : callable
        `psi(*data, params)` has a row for each row used. Its weighted sum is zero.
    """

    def __init__(
        self,
        root: Root,
        layout: Layout,
        sample: Sample,
        psi: Callable[..., Any],
        data: Sequence[Any],
        model: Covariance | None = None,
        *,
        title: str,
        notes: Sequence[str] = (),
        **options: Any,
    ) -> None:
        title = f"{title}: {sample.source.formula}" if sample.source else title
        notes = (*sample.notes, *notes)
        covariance = sample.covariance or choose("model", None, model)
        super().__init__(
            root, layout, covariance, model, title=title, notes=notes, withhold=sample.withhold, **options
        )
        self.psi, (self._sample, self._data) = psi, sample.for_result(data)

    @cached_property
    def data(self) -> tuple[Any, ...]:
        """The arguments of `psi` that come before the parameters. Design matrices keep their labels."""
        labels = {id(design.X): design.labels for design in self._sample.designs.values()}
        data = tuple(_labelled(value, labels.get(id(value))) for value in self._data)
        frames = [given for given in self._inputs if not isinstance(given[0], str)]
        if frames and self._sample.source is not None and isinstance(data[0], np.ndarray):
            note_built(data, *frames[0], self._sample.given.n, self._sample.kept)
        return data

    @property
    def weights(self) -> Array | None:
        """The weights of the rows used, if any."""
        return None if self._sample.weights is None else read_only(self._sample.weights)

    @property
    def freq(self) -> Array | None:
        """The number of repeats of the rows used, if any."""
        return None if self._sample.freq is None else read_only(self._sample.freq)

    @property
    def rows(self) -> Array:
        """The positions, in the data as given, of the rows used: the complete ones in any subset."""
        return read_only(self._sample.selection.positions)

    def column(self, column: Any) -> Array:
        """A column on the rows used, from its name in the frame or from a value for each row of the frame."""
        return as_vector(self._sample.selection.align(column, "the column"), "the column")

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        """A covariance whose columns may be names in the frame."""
        return self._sample.resolve(super()._chosen(cov, cluster))

    def _as_read(self, call: Call) -> Call:
        return self._sample.as_read(call)

    @summed
    def _explains(self) -> Any:
        sample = self._sample
        columns = sample.y.reshape(sample.rows.n, -1).T
        return np.array([sample.total(y**power) for y in columns for power in (1, 2)])

    def _caveats(self) -> tuple[str, ...]:
        return tuple(self._sample.notes)

    def _details(self) -> list[tuple[str, str]]:
        return [*self._sample.left_out(), *super()._details()]


def _labelled(value: Any, labels: Sequence[str] | None) -> Any:
    if labels is None or not isinstance(value, np.ndarray):
        return value
    import pandas as pd

    return as_data(pd.DataFrame(value, columns=list(labels), copy=False))
