"""ψ with the equations of its own sums over rows stacked under it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import Node, Record, refuse
from esteq.compiler.lower.program import Program
from esteq.compiler.plain.agreement import AGREEMENT, NUDGE, agree, nudged
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement, Blocks
from esteq.compiler.trace.recording import record_as_written
from esteq.compiler.transforms.totals import Rewriting, Total
from esteq.data.params import Layout
from esteq.linalg.matrices import dense


class Sum(NamedTuple):
    """One sum over rows, with a parameter for each of its `size` entries."""

    size: int
    depth: int  # it holds only sums of lesser depth
    line: str | None  # None for one that differentiation made

    @property
    def name(self) -> str:
        return f"the sum at {self.line}" if self.line else "a sum over rows"


class _Extended(NamedTuple):
    """The user's parameters, followed by some that ψ is not given."""

    own: Layout
    size: int

    @property
    def parts(self) -> Any:
        return self.own.parts

    def unpack(self, vector: Any) -> Any:
        return self.own.unpack(vector[: self.own.size])


def _rewriting(record: Record, psi: Psi, n: int, estimate: Callable[[Total], Node]) -> Rewriting:
    with record.tape:
        outputs = [node for _, node in record.blocks]
        return Rewriting(record.tape, outputs, psi.n_data or n, estimate, closure=psi.n_data is None)


class StackedPsi(Psi):
    """Its parameters and equations are those of ψ, and then those of the `sums`.

    Only the record can take a sum apart, so a plain call evaluates a record too. That one is first compared
    with the user's function, with each sum at its own value. Where they differ, every row is NaN.
    """

    stacks_sums = True
    sums: tuple[Sum, ...]
    _n: int  # the rows, which a closure does not show

    @classmethod
    def of(cls, psi: Psi, beta: Array, n: int) -> tuple[StackedPsi, Array]:
        """The stack for a ψ with `n` rows, and `beta` followed by the values of the sums there."""
        totals = _rewriting(record_as_written(psi, beta, n), psi, n, Total.solution).totals
        stacked = object.__new__(cls)
        stacked.__dict__.update(psi.__dict__, _plain=None, _n=n, row_axes=None)
        stacked.sums = tuple(Sum(total.numerator.size, total.depth, total.line) for total in totals)
        stacked.hidden = hidden = sum(part.size for part in stacked.sums)
        stacked.layout = _Extended(psi.layout, psi.layout.size + hidden)  # type: ignore[assignment]
        stacked.equations += hidden
        return stacked, np.concatenate([beta, *(total.solution().value() for total in totals)])

    @property
    def summed_rows(self) -> int:
        return self.n_data or self._n

    @property
    def shown(self) -> int:
        """The number of the user's own parameters."""
        return self.layout.own.size  # type: ignore[attr-defined]

    @property
    def depths(self) -> Array:
        """Of each parameter of the sums."""
        return np.repeat([part.depth for part in self.sums], [part.size for part in self.sums])

    @property
    def hidden_names(self) -> list[str]:
        return [part.name for part in self.sums for _ in range(part.size)]

    def as_written(self) -> Psi:
        psi = object.__new__(Psi)
        psi.__dict__.update(self.__dict__, _plain=None, layout=self.layout.own, hidden=0)  # type: ignore[attr-defined]
        psi.equations -= self.hidden
        return psi

    def completed(self, record: Record) -> Record:
        parts, equations, start = list(self.sums), [], self.shown

        def parameter(total: Total) -> Node:
            nonlocal start
            if not parts or (part := parts.pop(0))[:2] != (total.numerator.size, total.depth):
                raise refuse("it takes other sums over the rows when the parameters or the rows change")
            gamma, start = ops.cut(record.beta, [slice(start, start + part.size)]), start + part.size
            equations.append((part.name, total.equations(gamma)))
            return gamma

        outputs = _rewriting(record, self, self._n, parameter).outputs
        own = [(key, node) for (key, _), node in zip(record.blocks, outputs, strict=True)]
        return record._replace(blocks=own + equations)

    def blocks(self, beta: Array) -> Blocks:
        plain, record = super().blocks(beta), record_as_written(self, beta, self.summed_rows)
        replayed = _rewriting(record, self, self._n, Total.solution).outputs
        stacked = [(key, node.value().astype(float)) for key, node in self.completed(record).blocks]
        is_faithful = len(plain) == len(replayed) and all(
            _agree(dense(block), node, self.summed_rows, beta)
            for (_, block), node in zip(plain, replayed, strict=True)
        )
        return stacked if is_faithful else [(key, block * np.nan) for key, block in stacked]

    def matrix(self, beta: Array, arrangement: Arrangement) -> Any:
        return arrangement.matrix([block for _, block in self.blocks(beta)])


def _agree(plain: Array, node: Node, n: int, beta: Array) -> bool:
    """Whether a block of the user's ψ is the value of a node that was recorded at `beta`."""
    if plain.shape != node.shape:
        return False
    replayed = dense(node.value())
    if n in plain.shape:
        return agree(*(np.moveaxis(x, x.shape.index(n), 0).reshape(n, -1) for x in (plain, replayed)))
    # An equation without rows is near zero at a root. The size of its terms shows when the parameters move.
    with np.errstate(all="ignore"):
        size = np.nan_to_num(abs(Program([node]).once(nudged(beta))[0] - replayed) / NUDGE, posinf=0)
    return bool(np.isclose(plain, replayed, AGREEMENT, AGREEMENT * size, equal_nan=True).all())
