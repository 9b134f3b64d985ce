"""Make one record of ψ."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from esteq._types import Array
from esteq.engine.exact.graph import BETA, DATA, Node, Tape, TooLong, ancestors, leaf, refuse
from esteq.engine.psi import Psi, length
from esteq.engine.record.standins import StandIns
from esteq.engine.record.tracer import Traced, as_node, traced
from esteq.engine.returns import blocks_of
from esteq.errors import PsiError
from esteq.inputs.arrays import as_data

T = TypeVar("T")

stand_ins: ContextVar[StandIns] = ContextVar("stand_ins")


class Record(NamedTuple):
    tape: Tape
    beta: Node
    blocks: list[tuple[str, Node]]


def attempt(run: Callable[[Tape, StandIns], T]) -> T:
    """Run a recording, and if it fails run it again with deeper stand-ins."""

    def once(deep: bool) -> T:
        token = stand_ins.set(StandIns(deep))
        try:
            with Tape() as tape, np.errstate(all="ignore"):
                tape.recording = True
                result = run(tape, stand_ins.get())
                tape.check_borrowed()
        finally:
            stand_ins.reset(token)
        if tape.refusal is not None:
            raise tape.refusal
        return result

    try:
        return once(deep=False)
    except (TooLong, PsiError):
        raise
    except Exception as first:
        try:
            return once(deep=True)
        except Exception:
            raise first from None


def recorded_argument(value: Any) -> Any:
    """An argument of a plain call, as a constant in a record."""
    return traced(as_data(value), 0)


def _require_one_sample(psi: Psi, data: list[Any], outputs: list[Node]) -> None:
    """Refuse an average of an argument that is not ψ's rows: a second sample, whose error would be ignored."""
    for name, value, given in zip(psi.arguments, psi.data, data, strict=True):
        if type(given) is Traced and value.shape[0] != psi.n_data and value.dtype.kind == "f":
            for node in ancestors(outputs):
                summed = (
                    node.kind == "reduce" and not node.deps & DATA and node.args[0].size >= 10 * node.size
                )
                if summed and psi.n_data not in node.shape and given.node in ancestors([node]):
                    raise PsiError(
                        f"psi sums over {name}, which does not have the {psi.n_data} rows of the other data, at "
                        f"{node.where()}. If it is a second sample, its error would be ignored: join the samples, with "
                        "an indicator, and give each its equation, as in first * (y - t[0]), (1 - first) * (y - t[1]). "
                        "If it is a known constant, let psi close over it."
                    )


def record(psi: Psi, beta: Array) -> Record:
    def run(tape: Tape, stand_in: StandIns) -> Record:
        variable = leaf(beta.copy(), BETA, kind="variable")
        data = [
            traced(value, DATA if length(value) == psi.n_data else 0, name)
            if length(value)
            else stand_in(value)
            for value, name in zip(psi.data, psi.series_names, strict=True)
        ]
        returned: Any = stand_in(psi.function)(*data, psi.layout.unpack(Traced(variable)))
        blocks = [(key, as_node(value)) for key, value in blocks_of(returned, psi.layout)]
        if any(
            node.kind == "nonzero" and node.deps >= BETA for node in ancestors(node for _, node in blocks)
        ):
            raise refuse("the number of rows picked by a mask depends on the parameters")
        _require_one_sample(psi, data, [node for _, node in blocks])
        return Record(tape, variable, blocks)

    return attempt(run)
