"""The effects' own block D of a bordered bread, held as cross-tables of levels.

Cell i adds `weights[f, g][i]` to the entry of D for its levels of the factors f and g. So a factor's own block
is diagonal, and the largest factor is eliminated exactly, together with any others that have its labels, as a
unit's trend has. What is left is the Schur complement S = D₂₂ − D₂₁D₁₁⁻¹D₁₂ (Abowd, Creecy and Kramarz, 2002).
D is singular wherever levels are redundant, and `solve` then gives one of the solutions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups
from esteq.linalg.graph_solver import SMALL, GraphSolver, Learnt
from esteq.linalg.matrices import dense
from esteq.linalg.tolerances import EPS, ROUNDING, TINY

Weight = Array | float
ByLevel = list[Array]  # for each factor, an array with a row for each level

TOLERANCE = 1e-11  # relative; leaves ten digits in a partialled column
_ZERO = 1e-10  # an eigenvalue of S beside a diagonal of one; a chain of 100,000 levels has 1e-9
_NOISE_MARGIN = 100  # times the error of S, since a product with it sums many entries
_DENSE = 3  # entries of a table for each cell, up to which it is an array
_FEW_ENTRIES = 100_000  # and so many more, since the fixed cost of a sparse product is that of these
_SPARE_PROBES = 3  # beyond the nullity, so that no null direction is missed by chance
# A random vector has a part of about one along a null direction, and a solve's error is far less than this.
_SEEN = 1e-3


def level_sums(groups: Groups, weight: Weight) -> Array:
    """The sum of the cells' weights in each level."""
    if isinstance(weight, float):
        return weight * np.bincount(groups.codes, minlength=groups.size)
    return np.bincount(groups.codes, weight, groups.size)


def _scaled(table: Any, rows: Array) -> Any:
    """A dense or sparse table with each row multiplied."""
    return table * rows[:, None] if isinstance(table, np.ndarray) else table.multiply(rows[:, None]).tocsr()


class CrossTable:
    """A weight that is missing is zero. `noise` is the relative error of the weights.

    Factors with the same labels share one `Groups`, and a symmetric D shares the weights of (f, g) and (g, f).
    """

    def __init__(
        self,
        factors: Sequence[Groups],
        weights: Mapping[tuple[int, int], Weight],
        noise: float = EPS,
        learnt: Learnt | None = None,
    ) -> None:
        self.factors, self.weights, self.noise, self._learnt = factors, weights, noise, learnt
        self.diagonals = [level_sums(groups, weights.get((f, f), 0.0)) for f, groups in enumerate(factors)]
        largest = max(factors, key=lambda groups: groups.size)
        self.first = [f for f, groups in enumerate(factors) if groups is largest]
        self.rest = [f for f, groups in enumerate(factors) if groups is not largest]
        self.symmetric = all(weights.get((g, f)) is weight for (f, g), weight in weights.items())
        ends = np.cumsum([0, *(factors[g].size for g in self.rest)])
        self._spans = {g: slice(*ends[place : place + 2]) for place, g in enumerate(self.rest)}
        self._size = int(ends[-1])
        self._tables: dict[tuple[int, int], Any] = {}
        self._constants: dict[float, Array] = {}

    def only(self, chosen: Sequence[int]) -> CrossTable:
        """The block of some of the factors."""
        weights = {
            (i, j): self.weights[f, g]
            for (i, f), (j, g) in product(enumerate(chosen), repeat=2)
            if (f, g) in self.weights
        }
        return CrossTable([self.factors[f] for f in chosen], weights, self.noise)

    @cached_property
    def transposed(self) -> CrossTable:
        if self.symmetric:
            return self
        weights = {(g, f): weight for (f, g), weight in self.weights.items()}
        return CrossTable(self.factors, weights, self.noise)

    @property
    def learnt(self) -> Learnt | None:
        """What a table of the same cells, with weights near these, can use."""
        return self._solver.learnt if "_solver" in self.__dict__ else self._learnt

    def table(self, f: int, g: int) -> Any:
        """The block of D for two factors, dense or sparse."""
        if (f, g) not in self._tables:
            mirrored = (g, f) in self._tables and self.weights.get((g, f)) is self.weights.get((f, g))
            self._tables[f, g] = self._tables[g, f].T if mirrored else self._tabulate(f, g)
        return self._tables[f, g]

    def _tabulate(self, f: int, g: int) -> Any:
        rows, columns, weight = self.factors[f], self.factors[g], self.weights.get((f, g), 0.0)
        shape = rows.size, columns.size
        if rows.size * columns.size <= _DENSE * len(rows.codes) + _FEW_ENTRIES:
            if rows is columns:
                return np.diag(self._own(f, g))
            cells = rows.codes * columns.size
            cells += columns.codes
            return level_sums(Groups(cells, rows.size * columns.size), weight).reshape(shape)
        from scipy.sparse import coo_array, diags_array

        if rows is columns:
            return diags_array(self._own(f, g)).tocsr()
        if (f, g) not in self.weights:
            return coo_array(shape)
        if isinstance(weight, float):
            if weight not in self._constants:
                self._constants[weight] = np.full(len(rows.codes), weight)
            weight = self._constants[weight]
        return coo_array((weight, (rows.codes, columns.codes)), shape)  # a sort would cost six products

    def _own(self, f: int, g: int) -> Array:
        """The diagonal block of two factors with the same labels."""
        return self.diagonals[f] if f == g else level_sums(self.factors[f], self.weights.get((f, g), 0.0))

    # The largest factor.

    @cached_property
    def blocks(self) -> Array:
        return np.array([[self._own(f, g) for g in self.first] for f in self.first]).transpose(2, 0, 1)

    @cached_property
    def _eliminated(self) -> tuple[Array, int, float]:
        """A generalised inverse of each level's block of D₁₁, the sum of their ranks, and their relative error."""
        if len(self.first) == 1:
            diagonal = self.diagonals[self.first[0]]
            inverse = np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=diagonal != 0)
            return inverse[:, None, None], int(np.count_nonzero(diagonal)), self.noise
        scale = np.column_stack([unit_scale(self.diagonals[f]) for f in self.first])
        scale = scale[:, :, None] * scale[:, None, :]
        if self.symmetric:
            values, left = np.linalg.eigh(self.blocks * scale)
            right = left.transpose(0, 2, 1)
        else:
            left, values, right = np.linalg.svd(self.blocks * scale)
        kept = abs(values) > max(ROUNDING, self.noise)
        inverse = np.where(kept, 1 / np.where(kept, values, 1), 0)
        blocks = ((left * inverse[:, None, :]) @ right).transpose(0, 2, 1) * scale
        return blocks, int(kept.sum()), max(self.noise, EPS * abs(inverse).max())

    @property
    def first_inverse(self) -> Array:
        """D₁₁⁻¹ as a (levels, factors, factors) array."""
        return self._eliminated[0]

    def _solve_first(self, b: ByLevel) -> ByLevel:
        inverse = self.first_inverse
        return [_total([inverse[:, i, j, None] * part for j, part in enumerate(b)]) for i in range(len(b))]

    # The others, scaled so that the diagonal of D₂₂ is one.

    @cached_property
    def _scale(self) -> Array:
        return np.concatenate([unit_scale(self.diagonals[g]) for g in self.rest])[:, None]

    @cached_property
    def _signed_scale(self) -> Array:
        """For the equations, so that the diagonal is positive whichever sign they were written with."""
        return self._scale * np.concatenate([np.sign(self.diagonals[g]) for g in self.rest])[:, None]

    def _from_rest(self, f: int, x: Array) -> Array:
        return _total([self.table(f, g) @ x[span] for g, span in self._spans.items()])

    def _from_first(self, x: ByLevel) -> Array:
        pairs = list(zip(self.first, x, strict=True))
        return np.concatenate([_total([self.table(g, f) @ part for f, part in pairs]) for g in self.rest])

    def _schur_times(self, x: Array) -> Array:
        x = x * self._scale
        through = self._from_first(self._solve_first([self._from_rest(f, x) for f in self.first]))
        return (np.concatenate([self._from_rest(g, x) for g in self.rest]) - through) * self._signed_scale

    def _schur(self) -> Any:
        def block(g: int, h: int) -> Any:
            found = self.table(g, h)
            for (i, e), (j, f) in product(enumerate(self.first), repeat=2):
                found = found - self.table(g, e) @ _scaled(self.table(f, h), self.first_inverse[:, i, j])
            return found

        blocks = [[block(g, h) for h in self.rest] for g in self.rest]
        if self._size <= SMALL:
            return np.block([[*map(dense, row)] for row in blocks]) * self._signed_scale * self._scale.T
        from scipy.sparse import block_array, coo_array

        whole = block_array([[*map(coo_array, row)] for row in blocks], format="csr")
        return whole.multiply(self._signed_scale).multiply(self._scale.T).tocsr()

    @cached_property
    def _solver(self) -> GraphSolver:
        diagonal = np.concatenate(self.diagonals)
        definite = self.symmetric and not diagonal.min() < 0 < diagonal.max()
        zero = max(_ZERO, _NOISE_MARGIN * self.error)
        return GraphSolver(self._schur_times, self._schur, self._size, definite, zero, self._learnt)

    @property
    def error(self) -> float:
        """The relative error of S, which may grow as the largest factor is eliminated."""
        return self._eliminated[2]

    def _lifted(self, rest: Array, solved: ByLevel | None = None) -> ByLevel:
        """The whole solution, from that for the other factors and from D₁₁⁻¹b₁."""
        through = self._solve_first([self._from_rest(f, rest) for f in self.first])
        found = {g: rest[span] for g, span in self._spans.items()}
        found |= {f: (solved[i] if solved else 0) - through[i] for i, f in enumerate(self.first)}
        return [found[f] for f in range(len(self.factors))]

    def norms(self, b: ByLevel) -> Array:
        """The length of each column of sums by level, on the scale on which D has a diagonal of one."""
        return np.sqrt(
            _total([unit_scale(d) ** 2 @ part**2 for d, part in zip(self.diagonals, b, strict=True)])
        )

    def solve(
        self, b: ByLevel, tolerance: float = TOLERANCE, floor: Any = 0.0, guess: ByLevel | None = None
    ) -> ByLevel:
        """D⁻¹b, with a residual of at most `tolerance` times the reduced b, plus `floor`. May raise `Unsolved`."""
        solved = self._solve_first([b[f] for f in self.first])
        if not self.rest:
            return solved
        own = np.concatenate([b[g] for g in self.rest]) * self._signed_scale
        reduced = own - self._from_first(solved) * self._signed_scale
        rounding = _NOISE_MARGIN * self.error * np.linalg.norm(own, axis=0) + TINY
        allowed = tolerance * np.linalg.norm(reduced, axis=0) + rounding + floor
        start = None
        if guess is not None:
            start = np.concatenate([guess[g] for g in self.rest]) / np.where(
                self._scale > 0, self._scale, np.inf
            )
        return self._lifted(self._solver.solve(reduced, allowed, start) * self._scale, solved)

    # Redundant levels.

    def _null_parts(self, vectors: Array) -> Array:
        """What is left of some scaled vectors once their part that S sees is taken out."""
        image = self._solver.times(vectors)
        allowed = (TOLERANCE + _NOISE_MARGIN * self.error) * np.linalg.norm(vectors, axis=0) + TINY
        return vectors - self._solver.solve(image, allowed)

    @cached_property
    def _components(self) -> dict[int, tuple[Array, Array]]:
        """For each other factor that can trade a constant with the largest, within each connected component of
        the two: the first level of each level's component, and those first levels that have any weight."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        found, largest = {}, self.factors[self.first[0]]
        for g, span in self._spans.items():
            other, linked = self.factors[g], np.not_equal(self.weights.get((g, g), 0.0), 0)
            cells = np.broadcast_to(linked, len(other.codes))
            one_of = np.zeros(largest.size, np.intp)  # a level of the other factor that each is linked to
            one_of[largest.codes[cells]] = other.codes[cells]
            ends = other.codes[cells], one_of[largest.codes[cells]]
            graph = coo_array((np.ones(len(ends[0])), ends), (other.size, other.size))
            graph.has_canonical_format = True  # repeated links do no harm, and to merge them takes a sort
            count, component = connected_components(graph.tocsr(), directed=False)
            heads, probe = Groups(component, count).first_rows(), np.zeros((self._size, 1))
            probe[span, 0] = np.random.default_rng(0).uniform(1, 2, count)[component]
            probe[span, 0] *= np.sqrt(abs(self.diagonals[g]))
            if np.linalg.norm(self._solver.times(probe)) <= (_ZERO + self.error) * np.linalg.norm(probe):
                found[g] = heads[component], heads[self.diagonals[g][heads] != 0]
        return found

    def _shifts(self, rest: Array, orders: Mapping[int, Array] | None = None) -> Array:
        """The null vector that agrees with `rest` in the first level of each component."""
        shifts = np.zeros_like(rest)
        for g, (heads, _) in self._components.items():
            if orders is not None:
                heads = orders[g][Groups(heads[orders[g]], len(heads)).first_rows()[heads]]
            shifts[self._spans[g]] = rest[self._spans[g]][heads]
        return shifts

    def normalised(self, x: ByLevel, orders: Mapping[int, Array]) -> ByLevel:
        """The solution with the same Dx in which each other factor's first level, in these orders, is zero.

        That is so in each connected component.
        """
        if not self.rest:
            return x
        shifts = self._lifted(
            self._shifts(np.concatenate([x[g] for g in self.rest]), orders) * (self._scale > 0)
        )
        return [part - shift for part, shift in zip(x, shifts, strict=True)]

    @cached_property
    def rank(self) -> int:
        """The number of levels that are not redundant.

        The null directions that connected components explain are counted. Any others, as in a gravity model or
        with age, period and cohort, show in the rank of the null parts of random vectors.
        """
        if not self.rest or self._size <= SMALL:
            return self._eliminated[1] + (self._solver.small_rank if self.rest else 0)
        rng, live, probes = np.random.default_rng(0), self._scale > 0, np.zeros((self._size, 0))
        unscale = np.where(live, 1 / np.where(live, self._scale, 1), 0)
        while True:
            more = self._null_parts(rng.normal(size=(self._size, probes.shape[1] or 1)) * live)
            probes = np.hstack([probes, more - self._shifts(more * self._scale) * unscale])
            others = int((np.linalg.svd(probes, compute_uv=False) > _SEEN).sum())
            if others <= probes.shape[1] - _SPARE_PROBES or np.linalg.norm(probes) < _SEEN**2:
                break
        explained = sum(len(heads) for _, heads in self._components.values())
        return self._eliminated[1] + int(live.sum()) - explained - others

    @cached_property
    def null_vector(self) -> ByLevel:
        """A random x with Dx = 0. What does not change along it does not depend on the choice of a solution."""
        rng = np.random.default_rng(0)
        sizes = [1 / np.sqrt(abs(diagonal).mean() or 1.0) for diagonal in self.diagonals]
        x = [
            size * rng.normal(size=(groups.size, 1)) for size, groups in zip(sizes, self.factors, strict=True)
        ]
        image = [_total([self.table(f, g) @ part for g, part in enumerate(x)]) for f in range(len(x))]
        null = [part - seen for part, seen in zip(x, self.solve(image), strict=True)]
        least = _SEEN**2 + _NOISE_MARGIN * self.error
        return [
            np.where(abs(part) > least * size, part, 0)[:, 0] for part, size in zip(null, sizes, strict=True)
        ]


def unit_scale(diagonal: Array) -> Array:
    """One over the square root of a diagonal's size, and zero for a level without weight."""
    return np.divide(1, np.sqrt(abs(diagonal)), out=np.zeros(diagonal.shape), where=diagonal != 0)


def _total(terms: list[Any]) -> Any:
    """The sum of fresh arrays, in the first of them."""
    total = terms[0]
    for term in terms[1:]:
        total += term
    return total
