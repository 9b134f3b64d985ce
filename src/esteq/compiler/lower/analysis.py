"""From a record of ψ to the nodes that give its rows, its sums and their derivatives."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.elementwise import as_dense
from esteq.compiler.graph.nodes import (
    BETA,
    BLOCK,
    FLOAT,
    ONE,
    ROWS,
    Node,
    Record,
    Unrecordable,
    ancestors,
    leaf,
    make,
)
from esteq.compiler.lower import continuity, poles
from esteq.compiler.lower.affine import keeps_affine
from esteq.compiler.lower.factoring import Factoring
from esteq.compiler.lower.lowering import Lowering
from esteq.compiler.lower.program import WEIGHTS
from esteq.compiler.plain.returns import Arrangement
from esteq.limits import MAX_BYTES, require_memory

_BLOCK_ENTRIES = 2**18  # of the widest array in a block, which then stays in cache
_BLOCK_ROWS = 2048, 32_768  # with fewer, the time goes to Python; with more, a column leaves the cache
_MOST_ENTRIES = 2**24  # of that array, which limits the memory of a very wide ψ
_FEWEST_ROWS = 16
_BROADCAST_REMEDY = "If an (n, 1) column meets an (n,) vector, NumPy broadcasts them to n by n: use .ravel()."


def _without_dense_copies(scores: Node) -> Node:
    """The scores as a sparse matrix, if some of their columns come from one."""

    def parts(node: Node) -> list[Node]:
        if node.kind == "concatenate":
            return [part for arg in node.args for part in parts(arg)]
        return [node.args[0] if node.function is as_dense else node]

    if scores.sparse or not any(part.sparse for part in parts(scores)):
        return scores
    joined = Node("hstack", tuple(parts(scores)), None, scores.shape, FLOAT)
    joined.sparse = True
    return joined


class Analysis:
    """Raises whatever stops ψ from being differentiated."""

    def __init__(self, record: Record, arrangement: Arrangement) -> None:
        self._tape, self._beta, self._arrangement = record.tape, record.beta, arrangement
        with self._tape:
            self.rows = Lowering(arrangement.n, record.beta)
            parts = self._lower([node for _, node in record.blocks])
            self.scores = ops.floats(ops.concatenate(parts, 1))
            self._compact = _without_dense_copies(self.scores)
            self.nodes = ancestors([self.scores], lambda node: not node.deps)
            self._require_memory()
            self._factoring = Factoring(self.rows)
            self._sums = {False: self._differentiate(ONE)}

    def _lower(self, blocks: list[Node]) -> list[Node]:
        if self._arrangement.listed_rows:
            whole = ops.concatenate([ops.reshape(block, (1, block.size)) for block in blocks], 0)
            return [self.rows.lower(whole, 0)]
        return [
            ops.broadcast(self.rows.shared(ops.reshape(block, (width,))), (ROWS, width))
            if axis is None
            else ops.reshape(self.rows.lower(block, axis), (ROWS, width))
            for block, axis, width in zip(
                blocks, self._arrangement.axes, self._arrangement.widths, strict=True
            )
        ]

    def _require_memory(self) -> None:
        for node in self.nodes if self.rows.mixing else ():
            if node.args and not node.deps & BLOCK and not node.sparse:
                require_memory(node.size, f"An array of shape {node.shape} inside psi", _BROADCAST_REMEDY)
                if self.rows.moves(node) and 8 * node.size * self._beta.size > MAX_BYTES // 4:
                    raise Unrecordable("rows mix, and the exact derivatives would need too much memory")

    def _differentiate(self, weight: Node) -> tuple[Node, Node]:
        total = self._factoring.sum(self.scores, weight)
        q, p = self._arrangement.q, self._beta.size
        return ops.reshape(self._factoring.fused(total), (q,)), ops.reshape(
            self._factoring.jacobian(total), (q, p)
        )

    def outputs(
        self, what: str, weighted: bool = False, jacobian: bool = False, scores: bool = False
    ) -> list[Node]:
        """The nodes for "scores", "denominators" or "factors", or for "sums" with weights, a Jacobian and scores."""
        if what == "scores":
            return [self._compact]
        if what == "denominators":
            return self.denominators
        with self._tape:
            if what == "factors":
                return [part for term in self._factoring.factors(self.scores) for part in term]
            if weighted not in self._sums:
                self._sums[weighted] = self._differentiate(WEIGHTS)
        return [*self._sums[weighted][: 1 + jacobian], *[self._compact] * scores]

    def total_with(self, weights: Array) -> Node:
        """Σψ with these weights for the stored rows, whatever the weights of the pass."""
        with self._tape:
            total = self._factoring.sum(self.scores, make("rows", (leaf(weights),), None, (ROWS,), FLOAT))
            return ops.reshape(self._factoring.fused(total), (self._arrangement.q,))

    def culprit(self) -> Node:
        """The first operation that combines rows."""
        first = min(self.rows.mixing, key=lambda node: node.serial)
        combining = ("reduce", "cumsum", "scatter", "discrete", "take", "dot", "slice")
        found = [node for node in ancestors([first]) if node.line and node.deps and node.kind in combining]
        return found[-1] if found else first

    def mixes(self) -> bool:
        return bool(self.rows.mixing)

    def is_linear(self) -> bool:
        return all(keeps_affine(node) for node in self.nodes if node.deps & BETA)

    def may_jump(self) -> bool:
        return continuity.may_jump(self.nodes, by_row=self.mixes())

    def may_kink(self) -> bool:
        return continuity.may_kink(self.nodes)

    @functools.cached_property
    def denominators(self) -> list[Node]:
        return poles.denominators(self.nodes)

    def denominators_by_row(self) -> tuple[bool, ...]:
        """For each denominator that can change sign, whether each row has its own."""
        return tuple(bool(node.deps & BLOCK) for node in self.denominators)

    def deterministic(self, uniform: Container[Node]) -> Array:
        """Which equations read no rows but those of the `uniform` arrays, whose entries are all equal."""
        varies: dict[Node, Array] = {}  # for each node of a block, a mask with the shape of one row

        for node in (node for node in self.nodes if node.deps & BLOCK):
            if node.kind == "rows":
                found: Any = any(not x.args and x.size > 1 and x not in uniform for x in ancestors([node]))
            elif node.function in ops.PRODUCTS and any(ops.equals(arg, 0) for arg in node.args):
                found = False
            elif node.kind in ("each", "broadcast"):
                found = functools.reduce(np.logical_or, [varies.get(arg, False) for arg in node.args])
            elif node.kind in ("slice", "reshape", "transpose", "concatenate"):
                found = node.runner()(*(varies[arg] for arg in node.args))
            else:
                found = any(varies[arg].any() for arg in node.args if arg in varies)
            varies[node] = np.broadcast_to(found, [1 if size == ROWS else size for size in node.shape])
        return ~varies[self.scores][0]

    def block_rows(self) -> int:
        q = self._arrangement.q
        if self._compact.sparse:  # each block yields dense q × q sums, so they must be few
            return int(np.clip(_MOST_ENTRIES // q, *_BLOCK_ROWS))
        nodes = ancestors([self.scores, *self._sums[False]], lambda node: not node.deps & BLOCK)
        widest = max(node.size // ROWS for node in nodes if ROWS in node.shape and not node.sparse)
        rows = min(max(_BLOCK_ENTRIES // widest, _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        return max(_FEWEST_ROWS, min(rows, _MOST_ENTRIES // widest))
