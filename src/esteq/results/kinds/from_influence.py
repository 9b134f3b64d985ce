"""Estimates that are made from their influence values, with no estimating equations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import choose, estimate
from esteq.data.arrays import NUMERIC, Table, as_data, read_only
from esteq.data.base import Data
from esteq.data.params import Layout, flatten
from esteq.data.rows import Rows, pandas_index
from esteq.errors import InputError, listing
from esteq.influence.values import Refit, ValueInfluence
from esteq.results.calls import dumps
from esteq.results.edited import up_to_date
from esteq.results.estimate import Estimate
from esteq.results.influence_values import observations_of, scaled_for
from esteq.results.kinds.sampled import Sampled, loaded_covariance, sampled_of, stored_covariance
from esteq.results.migrations import loads
from esteq.results.selection import label_order, one_array

# Influence values have mean zero. Theirs may be this many standard errors from it, which chance never gives.
OFF_CENTRE = 6


class InfluenceEstimate(Estimate, kind="InfluenceEstimate"):
    """Estimates that hold their own influence values, and so can take another covariance or join a stack."""

    _influence: ValueInfluence
    _sampled: Sampled
    _covariance: Covariance
    _declared: Covariance | None

    @classmethod
    def of(
        cls,
        params: Array,
        values: Array,
        names: Sequence[str] | None = None,
        *,
        sample: Any = None,
        like: Any = None,
        data: Data | None = None,
        covariance: Covariance | None = None,
        withhold: bool | None = None,
        refit: Refit | None = None,
        count: int | None = None,
        members: Array | None = None,
        layout: Layout | None = None,
        title: str = "Estimates",
    ) -> Self:
        """Estimates whose error is about Σ weightᵢ·freqᵢ·valuesᵢ. The rest is as for `ValueInfluence`.

        The rows are those of one of three: a model's `sample`, a fit that these estimates are `like`, or bare
        `data`. The first two also give the covariance, unless another is given.
        """
        declared = None
        if sample is not None:
            data, sampled = Data(sample.rows, sample.weights, sample.freq), Sampled.of_sample(sample)
            covariance = covariance or sample.covariance
            withhold = sample.withhold if withhold is None else withhold
        elif like is not None:
            data, sampled = like._influence.data, sampled_of(like)
            declared = like._declared
            covariance = covariance or (declared if like._covariance.model_based else like._covariance)
            withhold = like._variance.withhold if withhold is None else withhold
        else:
            assert data is not None
            sampled = Sampled(data.rows)
        point = read_only(np.array(params, float, ndmin=1))
        influence = ValueInfluence(point, read_only(values), data, refit, count, members)
        result = cls._of(
            params=point, _point=point, _contrast=influence.basis, _layout=layout or one_array(point.shape),
            _labels=names, _title=title, _influence=influence, _sampled=sampled,
            _declared=declared,
        )  # fmt: skip
        return result._under(covariance or choose(None), withhold is None or withhold)

    @property
    def _origin(self) -> Self:
        return self

    def _under(self, covariance: Covariance, withhold: bool) -> Self:
        declared = covariance if covariance.declares_dependence else self._declared
        errors = estimate(covariance, self._influence, withhold)
        return self._replace(_errors=errors, _covariance=covariance, _declared=declared)

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Self:
        """The same estimates with another covariance. See `Fit.with_cov`."""
        if cov is None and cluster is None and not withhold:
            return self._under(self._covariance, withhold)
        return self._under(self._chosen(*up_to_date(self._inputs, cov, cluster)), withhold)

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        return self._sampled.resolve(choose(cov, cluster, None, self._declared))

    @property
    def nobs(self) -> int:
        """The number of observations."""
        return self._influence.data.nobs

    @property
    def influence(self) -> Array:
        """The influence function, (rows, estimates), scaled as `Fit.influence` is."""
        data, values = self._influence.data, self._influence.values
        weights = np.ones(len(values)) if data.weights is None else data.weights
        counted = weights != 0 if data.freq is None else weights * data.freq != 0
        return scaled_for(
            read_only(np.where(counted[:, None], self.nobs * weights[:, None] * values, 0)), data
        )

    def _facts(self) -> list[tuple[str, str]]:
        return [("Observations", f"{self.nobs:,}"), *super()._facts()]

    def _plain(self) -> dict[str, Any]:
        influence, data = self._influence, self._influence.data
        return super()._plain() | {
            "values": influence.values,
            "data": (data.rows.index, data.weights, data.freq, data.units, data.chosen),
            "refit": influence.refit and dumps(influence.refit),
            "count": influence.scores.k,
            "members": influence.members,
            "sampled": self._sampled.plain(),
            "covariance": stored_covariance(self._covariance),
            "declared": stored_covariance(self._declared),
        }

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        values, (index, *columns), stored = plain["values"], plain["data"], plain["refit"]

        def refit(multipliers: Array) -> Array:  # opened only when needed, so that the numbers always load
            return loads(stored)(multipliers)

        data = Data(Rows(len(values), index), *columns)
        influence = ValueInfluence(
            plain["point"], values, data, stored and refit, plain["count"], plain.get("members")
        )
        return (
            super()
            ._from_plain(plain)
            ._replace(
                _influence=influence,
                _sampled=Sampled.from_plain(plain["sampled"]),
                _covariance=loaded_covariance(plain["covariance"]),
                _declared=loaded_covariance(plain["declared"]),
            )
        )


def _matrix(influence: Any, names: Sequence[str] | None, size: int) -> tuple[Array, Sequence[str] | None]:
    """A column for each estimate, matched by name if both have names, and those names."""
    if isinstance(influence, Mapping):
        import pandas as pd

        influence = pd.DataFrame(influence)
    values = as_data(influence)
    if isinstance(values, Table) and values.columns != tuple(map(str, range(size))):
        if names is None:
            names = values.columns if values.shape[1] == size else None
        elif set(names) <= set(values.columns):
            values = values.select(names)
        elif order := label_order(values.columns, names):
            values = values.select([values.columns[place] for place in order])
        elif set(names) & set(values.columns):
            raise InputError(f"influence has the columns {listing(values.columns)}, for {listing(names)}.")
    matrix = np.asarray(values)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.dtype.kind not in NUMERIC or matrix.ndim != 2 or matrix.shape[1] != size or len(matrix) < 2:
        raise InputError(
            f"influence must hold numbers, with a row for each of two or more observations and {size} "
            f"column{'s' * (size > 1)}, one for each estimate; got shape {np.shape(values)}."
        )
    return matrix, names


def _require_centred(values: Array, rows: Rows, names: Sequence[str]) -> None:
    if (gaps := ~np.isfinite(values)).any():
        row, column = np.argwhere(gaps)[0]
        raise InputError(
            f"The influence on {names[column]!r} is missing or infinite in {rows.label(int(row))}. "
            "A row that was not used has an influence of zero."
        )
    if (off := abs(values.sum(axis=0)) > OFF_CENTRE * np.linalg.norm(values, axis=0)).any():
        raise InputError(
            f"Influence values have mean zero, but those of {names[off.argmax()]!r} have mean "
            f"{values[:, off.argmax()].sum():.4g}. If they are terms whose mean is the estimate, subtract it."
        )


def from_influence(
    params: Any, influence: Any, names: Sequence[str] | None, cluster: Any, cov: Any, withhold: bool
) -> Estimate:
    point, layout = flatten(params, "params")
    labelled = any(part.path or part.labels for part in layout.parts)
    matrix, names = _matrix(
        influence, layout.names(names) if labelled or names is not None else None, len(point)
    )
    rows, names = Rows(len(matrix), pandas_index(influence)), layout.names(names)
    values = matrix / observations_of(influence, rows.n)
    _require_centred(values, rows, names)
    result = InfluenceEstimate.of(
        point, values, names, data=Data(rows), covariance=choose(cov, cluster), withhold=withhold,
        layout=layout, title="Estimates from influence values",
    )  # fmt: skip
    return result._replace(_inputs=((influence, influence),))


Estimate._from_influence = staticmethod(from_influence)
