"""Make one record of ψ."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, DATA, Node, Record, Tape, TooLong, ancestors, leaf, refuse
from esteq.compiler.graph.traced import Traced, as_node
from esteq.compiler.plain.arguments import has_rows, held, length
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import blocks_of
from esteq.compiler.trace.frames import traced
from esteq.compiler.trace.standins import StandIns
from esteq.data.arrays import as_data
from esteq.errors import PsiError

T = TypeVar("T")

stand_ins: ContextVar[StandIns] = ContextVar("stand_ins")


def attempt(run: Callable[[Tape, StandIns], T]) -> T:
    """Run a recording, and if it fails run it again with deeper stand-ins."""

    def once(stand_in: StandIns) -> T:
        token = stand_ins.set(stand_in)
        try:
            with Tape() as tape, np.errstate(all="ignore"):
                tape.recording = True
                result = run(tape, stand_in)
                tape.check_borrowed()
        finally:
            stand_ins.reset(token)
            stand_in.forget()
        if tape.refusal is not None:
            raise tape.refusal
        return result

    shallow = StandIns()
    try:
        return once(shallow)
    except Exception as first:
        if isinstance(first, TooLong | PsiError) or not shallow.could_go_deeper:
            raise
        try:
            return once(StandIns(deep=True))
        except Exception:
            raise first from None


def unless_unrecordable(run: Callable[..., T], *arguments: Any) -> T | None:
    """`run(*arguments)`, or None if the user's code cannot run on stand-ins, which may raise anything.

    A name that is missing from a library is no such case, and must not be hidden by a slower route.
    """
    try:
        return run(*arguments)
    except ImportError:
        raise
    except Exception:
        return None


def recorded_argument(value: Any) -> Any:
    """An argument of a plain call, as a constant in a record."""
    return traced(as_data(value), 0)


def _counts_by_the_parameters(tape: Tape, outputs: list[Node]) -> bool:
    counts = [node for node in tape.nodes.values() if node.kind == "nonzero" and node.deps >= BETA]
    return bool(counts) and not set(counts).isdisjoint(ancestors(outputs))


def record(psi: Psi, beta: Array) -> Record:
    """The record of ψ's equations, with those of its sums over rows if it stacks them."""
    if not psi.stacks_sums:
        return record_as_written(psi, beta)
    stacked: Any = psi
    return stacked.completed(record_as_written(psi, beta, stacked.summed_rows))


def record_as_written(psi: Psi, beta: Array, summed_rows: int | None = None) -> Record:
    """With `summed_rows`, what a mask picks from so many rows can be summed, and cannot be computed."""

    def run(tape: Tape, stand_in: StandIns) -> Record:
        tape.rows = summed_rows

        def given(value: Any, origin: Any) -> Any:
            if length(value):
                return traced(value, DATA if has_rows(value, psi.n_data) else 0, origin)
            tape.escaped |= any(array.shape[0] for array in held(value))
            return stand_in(value)

        variable = leaf(beta.copy(), BETA, kind="variable")
        data = map(given, psi.data, psi.origins)
        returned: Any = stand_in(psi.function)(*data, psi.layout.unpack(Traced(variable)))
        blocks = [(key, as_node(value)) for key, value in blocks_of(returned, psi.layout)]
        if summed_rows is None and _counts_by_the_parameters(tape, [node for _, node in blocks]):
            raise refuse("the number of rows picked by a mask depends on the parameters")
        return Record(tape, variable, blocks)

    return attempt(run)
