"""One record of ψ, compiled.

ψ is recorded for every fit. What follows from the record's form alone, and not from its data, is kept
and reused by later records of the same form, as in a simulation.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import Node, Record, ancestors, any_nan, leaf
from esteq.compiler.lower.affine import is_half_space
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.lower.lowering import is_plain_index
from esteq.compiler.lower.program import Program
from esteq.compiler.lower.reuse import Reuse
from esteq.compiler.lower.row_slopes import row_gradients
from esteq.compiler.passes import Factors, Partial, Selection, Want
from esteq.compiler.plain.psi import Psi
from esteq.compiler.trace.recording import record

T = TypeVar("T")

_LONGEST_KEPT = 1000  # nodes; what is learnt of a longer record would take too much memory to keep
_GLANCE = 16  # entries


@lru_cache(maxsize=64)
def _facts_of(form: Hashable) -> dict[Any, Any]:
    """The one dict in which all records of a form keep what is learnt of it."""
    return {}


def _form(nodes: list[Node], places: dict[Node, int], p: int) -> Hashable:
    """All that the analysis can depend on: the operations, the numbers, and any positions of parameters."""
    form: list[Hashable] = []
    for node in nodes:
        if node.args:  # its type and what it depends on follow from these
            static = repr(node.static) if node.kind == "slice" else node.static
            form.append((node.kind, node.shape, static, *map(places.get, node.args)))
        else:
            is_read = not node.deps and (not node.shape or is_plain_index(node, p))
            content = node.known.tobytes() if is_read else None
            form.append((node.kind, node.shape, node.dtype, node.deps, node.static, node.sparse, content))
    return tuple(form)


def _is_uniform(values: Any) -> bool:
    """Whether an array has several entries, all equal. A few of them usually settle it."""
    if not isinstance(values, np.ndarray) or values.size < 2:
        return False
    few = values.flat[:_GLANCE].tolist()
    return few.count(few[0]) == len(few) and bool((values == few[0]).all())


class Plan:
    """A record of ψ at `beta`, with its traits and programs. Raises whatever stops ψ from being recorded."""

    def __init__(self, psi: Psi, beta: Array) -> None:
        self.record = record(psi, beta)
        self.tape, self.arrangement = self.record.tape, psi.arrange(self.record.blocks)
        outputs = [node for _, node in self.record.blocks]
        self._nodes = ancestors(outputs)
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._guards = Program([node for node, _ in self.tape.guards]) if self.tape.guards else None
        ends = tuple(self._places[node] for node in outputs)
        kept = len(self._nodes) <= _LONGEST_KEPT
        form = kept and (_form(self._nodes, self._places, len(beta)), ends, self.arrangement, len(beta))
        self._start(_facts_of(form) if form else {})

    def _start(self, facts: dict[Any, Any]) -> None:
        self._facts, self.lock = facts, threading.RLock()
        self._analysis: Analysis | None = None
        self._programs: dict[Any, Program] = {}
        self.mixes = self.fact(Analysis.mixes)
        self.linear = self._guards is None and self.fact(Analysis.is_linear)
        self.may_jump = self._guards is not None or self.tape.printed or self.fact(Analysis.may_jump)

    @property
    def analysis(self) -> Analysis:
        with self.lock:
            self._analysis = self._analysis or Analysis(self.record, self.arrangement)
        return self._analysis

    def fact(self, find: Callable[[Analysis], T]) -> T:
        """`find(analysis)`, which must depend on the record's form alone and hold none of its nodes."""
        if find not in self._facts:
            self._facts[find] = find(self.analysis)
        return self._facts[find]

    @property
    def block_rows(self) -> int:
        return self.fact(Analysis.block_rows)

    @cached_property
    def deterministic(self) -> Array:
        uniform = [node for node in self._nodes if node.kind == "constant" and _is_uniform(node.known)]
        key = "deterministic", *(self._places[node] for node in uniform)
        if key not in self._facts:
            self._facts[key] = self.analysis.deterministic(uniform)
            self._facts[key].flags.writeable = False
        return self._facts[key]

    def holds_at(self, beta: Array) -> bool:
        """Whether ψ takes the same branches at `beta` as it did when recorded."""
        if self._guards is None:
            return True
        with np.errstate(all="ignore"):
            outcomes = self._guards.once(beta)
        return all(bool(now) == then for now, (_, then) in zip(outcomes, self.tape.guards, strict=True))

    def may_jump_among(self, points: Iterable[Array]) -> bool:
        """False if ψ is continuous in the convex hull of the points, as it is far from the limit of an `if`."""
        if self._guards is None or self.tape.printed or self.fact(Analysis.may_jump):
            return self.may_jump
        return not (
            all(is_half_space(node) for node, _ in self.tape.guards) and all(map(self.holds_at, points))
        )

    def has_nan(self) -> bool:
        """Whether any array of floats that is compared, or that leads to one that is, holds a NaN."""
        return any_nan(ancestors(node for node in self._nodes if node.args and node.dtype.kind in "bi"))

    def program(self, key: tuple[Any, ...]) -> Program:
        """The program for `Analysis.outputs(*key)`."""
        if key not in self._programs:
            with self.lock:
                if self.mixes:  # its constants are large, and better computed once
                    self._programs[key] = Program(self.analysis.outputs(*key))
                else:
                    if key not in self._facts:
                        self._facts[key] = self._compiled(key)
                    self._programs[key] = self._facts[key].given(self._nodes)
        return self._programs[key]

    def custom(self, find: Callable[[Analysis], tuple[list[Node], T] | None]) -> tuple[Program, T] | None:
        """The program for the nodes that `find` gives, and its second result, which is kept like a `fact`."""
        with self.lock:
            if find not in self._facts:
                found = find(self.analysis)
                self._facts[find] = found and (Program(found[0], inputs=self._places), found[1])
        compiled = self._facts[find]
        return compiled and (compiled[0].given(self._nodes), compiled[1])

    def with_data(self, old: Sequence[Any], new: Sequence[Any]) -> Plan:
        """A twin that reads each `new` array in the place of an `old` one, which only β-dependent nodes may use.

        The rows must not mix, and ψ must not branch on the parameters.
        """
        swaps = {id(before): after for before, after in zip(old, new, strict=True)}
        twin = copy.copy(self)
        twin._programs = {}
        twin._nodes = [leaf(swaps[id(x.known)], x.deps) if id(x.known) in swaps else x for x in self._nodes]
        return twin

    def _compiled(self, key: tuple[Any, ...]) -> Program:
        """A search begins by asking for all the sums, whose program has the others within it."""
        whole = self._facts.get(("sums", key[:2] == ("sums", True), True, True))
        if whole is not None and key[0] in ("sums", "scores"):
            wanted = (True, *key[2:]) if key[0] == "sums" else (False, False, True)
            return whole.only([place for place, is_wanted in enumerate(wanted) if is_wanted])
        return Program(self.analysis.outputs(*key), inputs=self._places)


class GradientPlan(Plan):
    """The plan of `sign` times each row's gradient. It is derived from `values` only if its form is new."""

    def __init__(self, psi: Psi, values: Plan, sign: int) -> None:
        self._values, self._sign, self.tape = values, sign, values.tape
        self._nodes, self._places, self._guards = values._nodes, values._places, values._guards
        self.arrangement = psi.arrange([("", ops.zeros((values.arrangement.n, psi.layout.size)))])
        self._start(values._facts.setdefault(("gradient", sign), {}))

    @cached_property
    def record(self) -> Record:  # type: ignore[override]
        tape, beta, ((_, values),) = self._values.record
        with tape:
            return Record(tape, beta, [("", row_gradients(values, beta, self._sign))])

    def has_nan(self) -> bool:
        return any_nan(self._nodes)  # derivatives make comparisons of their own


class PlanPoint:
    """A plan at one value of the parameters."""

    def __init__(self, plan: Plan, beta: Array, kept: Reuse | None = None) -> None:
        self._plan, self._beta, self._kept = plan, beta, kept
        self._ready: dict[Any, Callable[..., list[Any]]] = {}

    def _run(self, key: tuple[Any, ...], rows: Selection, weights: Array | None = None) -> list[Any]:
        with self._plan.lock:
            if (run := self._ready.get(key)) is None:
                run = self._ready[key] = self._plan.program(key).at(self._beta, self._kept)
        return run(rows, weights)

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        found = self._run(("sums", weights is not None, want.jacobian, want.scores), rows, weights)
        jacobian = found[1] if want.jacobian else None
        if jacobian is not None and want.directions is not None:
            used = want.directions.any(axis=1)  # the slope in a parameter that is held may be NaN
            jacobian = jacobian[:, used] @ want.directions[used]
        return Partial(found[0], jacobian, found[-1] if want.scores else None)

    def scores(self, rows: Selection) -> Any:
        return self._run(("scores",), rows)[0]

    def denominators(self, rows: Selection) -> list[Array]:
        return self._run(("denominators",), rows)

    def factors(self, rows: Selection) -> Factors:
        parts = self._run(("factors",), rows)
        left, right, predictors = (
            parts[i] if len(parts) == 3 else np.concatenate(parts[i::3]) for i in range(3)
        )
        if not np.isfinite(right.sum()):  # a NaN in a design is masked where it has no effect
            right = np.where(left.any(axis=2, keepdims=True), right, 0.0)
        if not np.isfinite(left.sum()):  # and so is an infinite slope in a predictor that cannot move
            left = np.where(right.any(axis=2, keepdims=True), left, 0.0)
        return Factors(left, right, predictors)
