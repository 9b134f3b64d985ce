"""A model's absorbed effects on Dask data: one pass finds the levels, by which every partition is then coded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from esteq.api.problem import Problem
from esteq.dask.data import DaskData
from esteq.dask.effects import PartitionedBordered
from esteq.dask.first_pass import Part
from esteq.dask.models.reading import read_partitions
from esteq.dask.models.sample import DaskSample
from esteq.dask.partitions import Piece
from esteq.dask.route import windowed
from esteq.data.effects import Effects, effects_in
from esteq.data.formula.absorbed import effect_terms
from esteq.data.formula.encoding import Evaluated
from esteq.data.labels import require_distinct
from esteq.data.lazy import by_partition_refusal, if_at_hand
from esteq.effects.profile import profiled_system
from esteq.errors import InputError
from esteq.models.inputs.sample import Arguments, Sample


def read_with_effects(
    effects: Sequence[str], y: Any, X: Any, given: Mapping[str, Any], *rest: Any, **options: Any
) -> Sample:
    """`read_partitions` for a model with effects, named in these texts or among the columns `given`."""
    terms = effect_terms(effects, [str(name) for name in getattr(X, "columns", ())])
    computed = [factor for term in terms for factor in term.factors]
    for factor in computed:
        if factor.learns or factor.looks_along_rows or factor.fills_gaps:
            why = "it is an effect that is not a plain function of its own row"
            raise InputError(by_partition_refusal(f"The term {factor.text}", why, "Compute it beforehand."))
    needed = {f"column {name!r}": name for term in terms for name in sorted(term.variables)}
    sample = read_partitions(y, X, {**given, **needed}, *rest, absorb=list(effects), **options)
    if sample.source is not None:
        Evaluated(sample.source.frame, computed).require_row_wise()
    return AbsorbingSample(**{field.name: getattr(sample, field.name) for field in fields(sample)})


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbingSample(DaskSample):
    """Its `absorbed` has the labels of the few rows alone."""

    def pose_by_part(
        self,
        psi: Callable[..., Any],
        arguments: Arguments,
        init: Any,
        names: Sequence[str] | None = None,
        *,
        made: Any = None,
        recount: bool = False,
    ) -> Problem:
        problem, effects = self.pilot.pose_by_part(psi, arguments, init, names, made=made), effects_in(init)
        bordered, levels = problem.system.route.bordered, self._levels()
        read = partial(
            _coded, partial(self.reader.part, arguments), levels, [x.start for x in effects.values()]
        )
        rows = DaskData.of(self.partitions, self._data(arguments, recount=recount).summary, read)
        route = windowed(rows, bordered.route.psi, bordered.theta(problem.start))
        whole = PartitionedBordered.of(route, effects, levels, problem.layout)
        return replace(problem, system=profiled_system(whole, rows, problem.start))

    def _levels(self) -> list[Any]:
        found = self.map_reduce(
            lambda part: tuple([factor.effects.levels] for factor in part.absorbed.values())
        )
        levels = [parts[0].append(parts[1:]).unique() for parts in found]
        source = self.source
        for factor, index in zip(self.absorbed.values(), levels, strict=True):
            for place, name in enumerate(factor.term.labels if factor.term else ()):
                # A result has let go of the frame, and its labels were checked at the fit.
                if (
                    source is not None
                    and name.calls is None
                    and if_at_hand(partial(_is_text, source, name.text))
                ):
                    require_distinct(index.get_level_values(place).unique().tolist(), f"Column {name.text!r}")
        return levels


def _is_text(source: Any, name: str) -> bool:
    return bool(source.frame.is_text(name))


def _coded(
    read: Callable[[Piece], Part], levels: Sequence[Any], starts: Sequence[float], piece: Piece
) -> Part:
    """The part with each row's place among all the levels, and with an offset for each factor as ψ's last data."""
    part = read(piece)
    if part.source is None:  # no row is complete
        return replace(part, codes=tuple(np.zeros(0, np.intp) for _ in levels))
    local: list[Effects] = [factor.effects for factor in part.source.absorbed.values()]
    codes = tuple(
        index.get_indexer(own.levels)[own.groups.codes] for index, own in zip(levels, local, strict=True)
    )
    offsets = {
        (place,): np.full(part.rows.n, start) for place, start in enumerate(starts, len(part.arguments))
    }
    return replace(part, arguments={**part.arguments, **offsets}, codes=codes)
