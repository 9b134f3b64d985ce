"""One record of ψ, analysed and compiled."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.engine import ops
from esteq.engine.factoring import Factoring, affine
from esteq.engine.graph import BETA, BLOCK, FLOAT, ONE, ROWS, Node, Unrecordable, ancestors
from esteq.engine.limits import MAX_BYTES, require_memory
from esteq.engine.lowering import Lowering
from esteq.engine.program import WEIGHTS, Program
from esteq.engine.psi import Psi
from esteq.engine.record.recording import record
from esteq.engine.route import Factors, Partial, Selection, Want
from esteq.engine.slopes import STEPS

_BLOCK_ENTRIES = 2**18  # of the widest array in a block, which then stays in cache
_BLOCK_ROWS = 2048, 32_768


class Plan:
    """Raises whatever stops ψ from being recorded or differentiated."""

    def __init__(self, psi: Psi, beta: Array) -> None:
        self.tape, self.beta, blocks = record(psi, beta)
        self.arrangement = psi.arrange(blocks)
        self._programs: dict[Any, Program] = {}
        self._lock = threading.Lock()
        with self.tape:
            self.rows = Lowering(self.arrangement.n, self.beta)
            self.scores = ops.floats(self._lower([node for _, node in blocks]))
            self.nodes = ancestors([self.scores], lambda node: not node.deps)
            self._require_memory()
            self._factoring = Factoring(self.rows)
            self._sums = {False: self._differentiate(ONE)}
        self._guards = Program([node for node, _ in self.tape.guards]) if self.tape.guards else None

    def _lower(self, blocks: Sequence[Node]) -> Node:
        self._compact: Node | None = None  # the scores without a dense copy of a sparse design
        if self.arrangement.listed_rows:
            whole = ops.concatenate([ops.reshape(block, (1, block.size)) for block in blocks], 0)
            return self.rows.lower(whole, 0)
        parts = []
        for block, axis, width in zip(blocks, self.arrangement.axes, self.arrangement.widths, strict=True):
            if axis is None:
                parts.append(ops.broadcast(self.rows.shared(ops.reshape(block, (width,))), (ROWS, width)))
            else:
                parts.append(ops.reshape(self.rows.lower(block, axis), (ROWS, width)))
        if len(parts) > 1 and any(part.sparse for part in parts):
            self._compact = Node("hstack", tuple(parts), None, (ROWS, self.arrangement.q), FLOAT)
        return ops.concatenate(parts, 1)

    def _require_memory(self) -> None:
        for node in self.nodes if self.rows.mixing else ():
            if node.args and not node.deps & BLOCK and not node.sparse:
                require_memory(node.size, f"An array of shape {node.shape} inside psi", _BROADCAST_REMEDY)
                if self.rows.moves(node) and 8 * node.size * self.beta.size > MAX_BYTES // 4:
                    raise Unrecordable("rows mix, and the exact derivatives would need too much memory")

    def _differentiate(self, weight: Node) -> tuple[Node, Node]:
        total = self._factoring.sum(self.scores, weight)
        q, p = self.arrangement.q, self.beta.size
        return ops.reshape(total, (q,)), ops.reshape(self._factoring.jacobian(total), (q, p))

    def culprit(self) -> Node:
        """The first operation that combines rows."""
        first = min(self.rows.mixing, key=lambda node: node.serial)
        combining = ("reduce", "cumsum", "scatter", "discrete", "take", "dot", "slice")
        if first.line is not None and first.kind in combining:
            return first
        found = [node for node in ancestors([first]) if node.line and node.deps and node.kind in combining]
        return found[-1] if found else first

    def holds_at(self, beta: Array) -> bool:
        """Whether ψ takes the same branches at `beta` as it did when recorded."""
        if self._guards is None:
            return True
        with np.errstate(all="ignore"):
            outcomes = self._guards.at(beta)(slice(0, 0), None)
        return all(bool(now) == then for now, (_, then) in zip(outcomes, self.tape.guards, strict=True))

    @cached_property
    def linear(self) -> bool:
        return self._guards is None and self.scores in affine(self.scores, self.rows)

    @cached_property
    def may_jump(self) -> bool:
        def steps(node: Node) -> bool:
            if node.kind != "each":
                return node.kind == "discrete"
            return node.static in STEPS or node.static in (np.remainder, np.copysign) or node.dtype.kind == "i"

        return self._guards is not None or any(node.deps & BETA and steps(node) for node in self.nodes)

    @cached_property
    def block_rows(self) -> int:
        if self.scores.sparse or self._compact:  # each block yields dense q × q sums, so they must be few
            return int(np.clip(64 * _BLOCK_ENTRIES // self.arrangement.q, *_BLOCK_ROWS))
        widths = [node.size // ROWS for node in self.nodes if ROWS in node.shape and not node.sparse]
        batch = max((source.batch[0] for source in self.rows.sources.values() if source.batch), default=1)
        widest = max(self.arrangement.q, *widths)
        rows = int(np.clip(_BLOCK_ENTRIES // widest, *_BLOCK_ROWS))
        return max(16, min(rows, 64 * _BLOCK_ENTRIES // (widest * batch)))

    def program(self, key: tuple[Any, ...]) -> Program:
        """The program for "scores", for "factors", or for "sums" with weights, a Jacobian and scores."""
        if key not in self._programs:
            with self._lock, self.tape:
                self._programs[key] = Program(self._outputs(*key))
        return self._programs[key]

    def _outputs(self, what: str, weighted: bool = False, jacobian: bool = False, scores: bool = False) -> list[Node]:
        if what == "scores":
            return [self._compact or self.scores]
        if what == "factors":
            return [part for term in self._factoring.factors(self.scores) for part in term]
        if weighted not in self._sums:
            self._sums[weighted] = self._differentiate(WEIGHTS)
        return [*self._sums[weighted][: 1 + jacobian], *[self._compact or self.scores] * scores]


_BROADCAST_REMEDY = "If an (n, 1) column meets an (n,) vector, NumPy broadcasts them to n by n: use .ravel()."


class PlanPoint:
    """A plan at one value of the parameters."""

    def __init__(self, plan: Plan, beta: Array) -> None:
        self._plan, self._beta = plan, beta
        self._ready: dict[Any, Callable[..., list[Any]]] = {}
        self._lock = threading.Lock()

    def _run(self, key: tuple[Any, ...], rows: Selection, weights: Array | None = None) -> list[Any]:
        with self._lock:
            if key not in self._ready:
                self._ready[key] = self._plan.program(key).at(self._beta)
        return self._ready[key](rows, weights)

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        total, *rest = self._run(("sums", weights is not None, want.jacobian, want.scores), rows, weights)
        jacobian = rest[0] if want.jacobian else None
        if jacobian is not None and want.directions is not None:
            used = want.directions.any(axis=1)  # the slope in a parameter that is held may be NaN
            jacobian = jacobian[:, used] @ want.directions[used]
        return Partial(total, jacobian, rest[-1] if want.scores else None)

    def scores(self, rows: Selection) -> Any:
        return self._run(("scores",), rows)[0]

    def factors(self, rows: Selection) -> Factors:
        parts = self._run(("factors",), rows)
        left, right, predictors = (parts[i] if len(parts) == 3 else np.concatenate(parts[i::3]) for i in range(3))
        if not np.isfinite(right.sum()):  # a NaN in a design is masked where it has no effect
            right = np.where(left.any(axis=2, keepdims=True), right, 0.0)
        return Factors(left, right, predictors)
