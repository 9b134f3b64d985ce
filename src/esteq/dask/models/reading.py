"""From a model's Dask arguments to a sample of the rows, and a way to read any partition like it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from esteq.cov.base import Covariance
from esteq.dask.first_pass import Part, summarise
from esteq.dask.models.sample import DaskSample, narrowed
from esteq.dask.models.terms import one_of_each_level, pooled_moments
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.pieces import is_lazy_frame
from esteq.data.arrays import as_data
from esteq.data.formula.encoding import NoRows, factors_of
from esteq.data.formula.terms import Factor, parse
from esteq.data.rows import Rows, as_freq, as_weights
from esteq.errors import InputError
from esteq.models.inputs.arguments import read
from esteq.models.inputs.from_formula import complete_rows
from esteq.models.inputs.sample import Arguments, Design, Learnt, Sample

_KEYWORDS = ("weights", "freq", "offset")


@dataclass(frozen=True)
class Reader:
    """`arguments.read` on one partition. A piece has the columns by role, and `alike` what all rows share."""

    alike: dict[str, Any]
    designs: tuple[str, ...]
    columns: tuple[str, ...]
    covariance: Covariance | None  # a formula drops the rows in which its columns are missing
    options: dict[str, Any]
    learnt: Learnt

    def _covariance(self, values: Piece) -> Covariance | None:
        covariance = self.covariance
        return covariance and covariance.with_columns({role: values[role] for role in covariance.columns})

    def sample(self, piece: Piece) -> Sample:
        values = self.alike | piece
        return read(
            values["y"],
            values["X"],
            cov=self._covariance(values),
            designs={role: values[role] for role in self.designs},
            columns={role: values[role] for role in self.columns},
            learnt=self.learnt,
            **{role: values[role] for role in _KEYWORDS if role in values},
            **self.options,
        )

    def part(self, arguments: Arguments | None, piece: Piece) -> Part:
        try:
            sample = self.sample(piece)
        except NoRows as error:
            return _empty(error, piece)
        sample, data = (sample, ()) if arguments is None else arguments(sample)
        kept = sample.source.kept if sample.source else None
        return Part(
            sample.rows,
            sample.weights,
            sample.freq,
            arguments={(place,): as_data(value) for place, value in enumerate(data)},
            complete=kept,
            dropped=piece["X"].shape[0] - sample.rows.n,
            source=sample,
        )

    def glance(self, partitions: int, piece: Piece) -> Part:
        """What a formula can tell of a partition before its levels are known."""
        values = self.alike | piece
        given = {role: values[role] for role in (*_KEYWORDS, *self.columns) if values.get(role) is not None}
        formulas = {"X": values["y"], **{role: values[role] for role in self.designs}}
        try:
            _, evaluated, columns = complete_rows(formulas, values["X"], given, self._covariance(values))
        except NoRows as error:
            return _empty(error, piece)
        evaluated.require_row_wise()
        index = evaluated.frame.rows.index
        rows = Rows(evaluated.n, index if evaluated.kept is None else index[evaluated.kept], partial=True)
        weights, freq = as_weights(columns.get("weights"), rows), as_freq(columns.get("freq"), rows)
        part = Part(rows, weights, freq, complete=evaluated.kept, gaps=evaluated.gaps, learnt=evaluated.state)
        return replace(part, required=one_of_each_level(evaluated, part.counted, partitions))


def _empty(error: NoRows, piece: Piece) -> Part:
    return Part(Rows(0), complete=np.arange(0), gaps=error.gaps, dropped=len(piece["X"]))


def _factors(formulas: Mapping[str, Any], frame: Any, beside: Sequence[str]) -> list[Factor]:
    others = tuple(str(name) for name in frame.columns if name not in beside)
    parsed = [parse(text, others) for text in formulas.values() if isinstance(text, str)]
    return factors_of(
        t for f in parsed for t in (f.outcomes, f.offsets, *(t for part in f.parts for t in part))
    )


def read_partitions(
    y: Any,
    X: Any,
    given: Mapping[str, Any],
    designs: Mapping[str, Any],
    covariance: Covariance | None,
    **options: Any,
) -> Sample:
    """`arguments.read` for Dask data, in one pass."""
    values, frame, dropping = {"y": y, "X": X, **designs, **given}, None, None
    if formula := isinstance(y, str):
        if not is_lazy_frame(X):
            raise InputError(
                f"A formula needs a data frame to take its columns from; got {type(X).__name__}."
            )
        labels = covariance.columns if covariance else {}
        beside = [name for name in (*given.values(), *labels.values()) if isinstance(name, str)]
        factors = _factors({"y": y, **designs}, X, beside)
        needed = [*(name for factor in factors for name in factor.variables), *beside]
        frame, values = X, values | labels | {"X": narrowed(X, needed)}
        dropping = covariance.with_columns(dict.fromkeys(labels, "")) if covariance and labels else None
    alike = {role: value for role, value in values.items() if isinstance(value, str | Real | None)}
    columns = tuple(role for role in given if role not in _KEYWORDS)
    reader = Reader(alike, tuple(designs), columns, dropping, options, Learnt())
    partitions = Partitions({role: value for role, value in values.items() if role not in alike})
    look = partial(reader.glance, len(partitions)) if formula else partial(reader.part, None)
    summary = summarise(partitions, look)
    state = pooled_moments(summary.learnt) if formula else {}
    sample = replace(reader, learnt=Learnt(state)).sample(summary.sample.piece)
    if sample.source is not None:
        coded = {
            role: Design(None, encoding=d.encoding, levels=d.levels) for role, d in sample.designs.items()
        }
        reader = replace(reader, learnt=Learnt(sample.designs["X"].encoding.state, coded))
    own = {field.name: getattr(sample, field.name) for field in fields(Sample)}
    whole = DaskSample(**own, partitions=partitions, summary=summary, reader=reader, frame=frame)
    return replace(whole, covariance=covariance and whole.resolve(covariance))
