"""From the Dask arguments of a ψ to its system."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from esteq.api.call import Call
from esteq.compiler.plain.arguments import held
from esteq.compiler.plain.psi import Psi, argument_names
from esteq.dask.data import DaskData
from esteq.dask.effects import Coder, PartitionedBordered, label_columns
from esteq.dask.first_pass import Part, summarise
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.pieces import is_lazy_number, row_count, take
from esteq.dask.route import filled, refusal, windowed, windowed_with_sums
from esteq.data.arrays import as_data
from esteq.data.lazy import holds_lazy, is_lazy
from esteq.data.params import flatten
from esteq.data.rows import Rows, as_freq, as_weights, shared_index
from esteq.effects.equations import psi_with_offsets
from esteq.effects.profile import profiled_system
from esteq.errors import InputError
from esteq.system.system import System


def system_of(call: Call) -> System:
    """The system of a ψ some of whose arguments are Dask collections.

    With effects, ψ has a parameter for each factor too, and the rows carry a `Coder`'s codes.
    """
    function, effects, start, layout = call.function, call.effects, call.start, call.layout
    if not holds_lazy(*call.data):
        raise InputError(
            "The labels of Effects are in Dask partitions, but the data are not. Call .compute() on them."
        )
    if effects:
        start, layout = flatten({key: 0.0 if key in effects else x for key, x in call.init.items()})
    data = [value.compute() if is_lazy_number(value) else value for value in call.data]
    given: dict[Any, Any] = {}
    names: dict[Any, str] = {}
    for place, (name, value) in enumerate(zip(argument_names(function, len(data)), data, strict=True)):
        items = (
            {(place, key): value[key] for key in value} if isinstance(value, Mapping) else {(place,): value}
        )
        given.update(items)
        names.update({key: name + "".join(f"[{item!r}]" for item in key[1:]) for key in items})
    counts = {
        role: value for role, value in (("weights", call.weights), ("freq", call.freq)) if value is not None
    }
    counts |= label_columns(effects)
    names.update({role: role for role in counts})
    lazy = {key: value for key, value in given.items() if is_lazy(value)}
    partitions = Partitions({**lazy, **counts}, names)
    for key, value in given.items():  # an array in memory has rows if it is as long as the data
        if key not in lazy and (length := row_count(value)) and length == partitions.rows():
            partitions.include(key, value, names[key])

    coder = Coder(effects, partitions) if effects else None
    places = [(len(data) + f,) for f in range(len(effects))]
    starts = [one.start for one in effects.values()]

    def read(piece: Piece) -> Part:
        own = {key: value for key, value in piece.items() if isinstance(key, tuple)}
        n = next(iter(own.values())).shape[0]
        rows = Rows(n, shared_index({names[key]: value for key, value in own.items()}), partial=True)
        arguments = {key: as_data(value) for key, value in own.items()}
        weights, freq = as_weights(piece.get("weights"), rows), as_freq(piece.get("freq"), rows)
        arguments |= {place: np.full(n, value) for place, value in zip(places, starts, strict=True)}
        return Part(rows, weights, freq, arguments=arguments, codes=coder.codes(piece) if coder else ())

    summary = summarise(partitions, read)
    for key in given.keys() - summary.sample.piece.keys():
        if any(summary.n in array.shape for array in held(given[key])):
            raise refusal(
                f"{names[key]} holds an array with all the rows",
                "Pass it as an argument, with its rows first.",
            )
    head = {key: take(x, slice(0, 2)) for key, x in summary.sample.piece.items() if isinstance(key, tuple)}
    psi = Psi(function, filled(tuple(data), head), layout, call.equations, extra=call.extra)
    rows = DaskData.of(partitions, summary, read)
    if coder:
        route = windowed(rows, psi_with_offsets(psi, effects, 2), start)
        bordered = PartitionedBordered.of(route, effects, coder.levels, layout.without(effects))
        return profiled_system(bordered, rows, start[bordered.betas])
    record = windowed_with_sums if call.sums and not call.influence_rows else windowed
    return System(record(rows, psi, start), rows, influence_rows=call.influence_rows)
