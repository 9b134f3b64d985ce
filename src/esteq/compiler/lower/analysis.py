"""From a record of ψ to the nodes that give its rows, its sums and their derivatives."""

from __future__ import annotations

import numpy as np

from esteq.compiler import ops
from esteq.compiler.differentiate.rules import STEPS
from esteq.compiler.elementwise import as_dense
from esteq.compiler.graph import BETA, BLOCK, FLOAT, ONE, ROWS, Node, Unrecordable, ancestors
from esteq.compiler.lower.affine import affine
from esteq.compiler.lower.factoring import Factoring
from esteq.compiler.lower.lowering import Lowering
from esteq.compiler.lower.program import WEIGHTS
from esteq.compiler.returns import Arrangement
from esteq.compiler.trace.recording import Record
from esteq.limits import MAX_BYTES, require_memory

_JUMPING = STEPS | {np.remainder, np.fmod, np.copysign, np.arctan2}
_LENGTHS = (np.absolute, np.fabs, np.square, np.hypot)
_BLOCK_ENTRIES = 2**18  # of the widest array in a block, which then stays in cache
_BLOCK_ROWS = 2048, 32_768
_BROADCAST_REMEDY = "If an (n, 1) column meets an (n,) vector, NumPy broadcasts them to n by n: use .ravel()."


def _without_dense_copies(scores: Node) -> Node:
    """The scores as a sparse matrix, if some of their columns come from one."""

    def parts(node: Node) -> list[Node]:
        if node.kind == "concatenate":
            return [part for arg in node.args for part in parts(arg)]
        return [node.args[0] if node.kind == "each" and node.static is as_dense else node]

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
        """The nodes for "scores", for "factors", or for "sums" with weights, a Jacobian and scores."""
        if what == "scores":
            return [self._compact]
        with self._tape:
            if what == "factors":
                return [part for term in self._factoring.factors(self.scores) for part in term]
            if weighted not in self._sums:
                self._sums[weighted] = self._differentiate(WEIGHTS)
        return [*self._sums[weighted][: 1 + jacobian], *[self._compact] * scores]

    def culprit(self) -> Node:
        """The first operation that combines rows."""
        first = min(self.rows.mixing, key=lambda node: node.serial)
        combining = ("reduce", "cumsum", "scatter", "discrete", "take", "dot", "slice")
        found = [node for node in ancestors([first]) if node.line and node.deps and node.kind in combining]
        return found[-1] if found else first

    def mixes(self) -> bool:
        return bool(self.rows.mixing)

    def is_linear(self) -> bool:
        return self.scores in affine(self.scores, self.rows)

    def may_jump(self) -> bool:
        lengths: set[Node] = set()  # nodes made from something like |r|, which can be zero where r is
        for node in self.nodes:
            function = node.static if node.kind == "each" else None
            if not node.deps & BETA:
                continue
            if node.kind == "discrete" or function in _JUMPING or (function and node.dtype.kind == "i"):
                return True
            if (
                function is np.arctan
                and node.args[0].static is np.divide
                and node.args[0].args[1].deps & BETA
            ):
                return True
            if (function is np.divide and node.args[1] in lengths) or (
                function is np.power and node.args[0] in lengths
            ):
                return True
            known = [arg in lengths for arg in node.args]
            squared = function is np.multiply and node.args[0] is node.args[1]
            kept = (
                all(known) if function is np.add else function in (None, np.sqrt, np.multiply) and any(known)
            )
            if (node.deps & BLOCK or self.rows.mixing) and (function in _LENGTHS or squared or kept):
                lengths.add(node)
        return False

    def block_rows(self) -> int:
        q = self._arrangement.q
        if self._compact.sparse:  # each block yields dense q × q sums, so they must be few
            return int(np.clip(64 * _BLOCK_ENTRIES // q, *_BLOCK_ROWS))
        nodes = ancestors([self.scores, *self._sums[False]], lambda node: not node.deps & BLOCK)
        widest = max(node.size // ROWS for node in nodes if ROWS in node.shape and not node.sparse)
        rows = min(max(_BLOCK_ENTRIES // widest, _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        return max(16, min(rows, 64 * _BLOCK_ENTRIES // widest))
