"""From a record of ψ to the nodes that give its rows, its sums and their derivatives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.elementwise import as_dense, shift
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
)
from esteq.compiler.lower import continuity, poles
from esteq.compiler.lower.affine import keeps_affine
from esteq.compiler.lower.factoring import Factoring
from esteq.compiler.lower.lowering import Lowering
from esteq.compiler.lower.program import WEIGHTS
from esteq.compiler.lower.row_slopes import factors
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
    """A record on one block of rows, with its sums and traits. Raises whatever stops it from being differentiated."""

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
            self._sums: dict[tuple[Node, bool], Node] = {}
        self._jacobian = self._sum(ONE, jacobian=True)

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

    def _sum(self, weight: Node, *, jacobian: bool = False) -> Node:
        """Σψ with a weight for each row, or its Jacobian."""
        if (weight, jacobian) not in self._sums:
            q, p, factoring = self._arrangement.q, self._beta.size, self._factoring
            with self._tape:
                total = factoring.sum(self.scores, weight)
                found = factoring.jacobian(total) if jacobian else factoring.fused(total)
                self._sums[weight, jacobian] = ops.reshape(found, (q, p) if jacobian else (q,))
        return self._sums[weight, jacobian]

    def outputs(
        self, what: str, weighted: bool = False, jacobian: bool = False, scores: bool = False
    ) -> list[Node]:
        """The nodes for "scores", "denominators" or "factors", or for "sums" with weights, a Jacobian and scores."""
        if what == "scores":
            return [self._compact]
        if what == "denominators":
            return self.denominators
        if what == "factors":
            with self._tape:
                return [part for term in factors(self.rows, self.scores) for part in term]
        weight = WEIGHTS if weighted else ONE
        found = [self._sum(weight)]
        if jacobian:
            found.append(self._sum(weight, jacobian=True))
        return [*found, self._compact] if scores else found

    def total_with(self, weights: Array) -> Node:
        """Σψ with these weights for the stored rows, whatever the weights of the pass."""
        return self._sum(Node("rows", (leaf(weights),), None, (ROWS,), FLOAT, BLOCK))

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
        # The maximum behind a `shift` cancels.
        return continuity.may_kink(ancestors([self.scores], lambda x: x.deps < BETA or x.function is shift))

    @functools.cached_property
    def denominators(self) -> list[Node]:
        return poles.denominators(self.nodes)

    def denominators_by_row(self) -> tuple[bool, ...]:
        """For each denominator that can change sign, whether each row has its own."""
        return tuple(bool(node.deps & BLOCK) for node in self.denominators)

    def deterministic(self, uniform: Container[Node]) -> Array:
        """Which equations read no rows but those of the `uniform` arrays, whose entries are all equal."""
        varies: dict[Node, Any] = {}  # for each node of a block, a bool, or a mask with the shape of one row

        def mask(node: Node) -> Array:
            return np.full([1 if size == ROWS else size for size in node.shape], varies[node])

        for node in self.nodes:
            if not node.deps & BLOCK:
                continue
            parts = [varies[arg] for arg in node.args if arg in varies]
            if node.kind == "rows":
                varies[node] = any(not x.args and x.size > 1 and x not in uniform for x in ancestors([node]))
            elif node.function in ops.PRODUCTS and any(ops.equals(arg, 0) for arg in node.args):
                varies[node] = False
            elif parts and all(part is True for part in parts):
                varies[node] = True
            elif node.kind in ("each", "broadcast"):
                varies[node] = functools.reduce(operator.or_, parts, False)
            elif node.kind in ("slice", "reshape", "transpose", "concatenate"):
                varies[node] = node.runner()(*map(mask, node.args))
            else:
                varies[node] = any(map(np.any, parts))
        return ~mask(self.scores)[0]

    def block_rows(self) -> int:
        q = self._arrangement.q
        if self._compact.sparse:  # each block yields dense q × q sums, so they must be few
            return int(np.clip(_MOST_ENTRIES // q, *_BLOCK_ROWS))
        nodes = ancestors([self.scores, self._jacobian], lambda node: not node.deps & BLOCK)
        widest = max(node.size // ROWS for node in nodes if ROWS in node.shape and not node.sparse)
        rows = min(max(_BLOCK_ENTRIES // widest, _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        return max(_FEWEST_ROWS, min(rows, _MOST_ENTRIES // widest))
