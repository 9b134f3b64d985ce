"""The joint rows of several steps, with their influence and their columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.columns import RESTATE, Supplied, coded, decoded, on_given
from esteq.combine.given_system import solved_again, widened
from esteq.combine.steps import Given, Step, grouped
from esteq.data.base import Data
from esteq.data.edits import as_series
from esteq.data.rows import Rows
from esteq.errors import ConvergenceError, InputError
from esteq.influence.base import Need
from esteq.influence.joint import Feed, JointInfluence, Part
from esteq.influence.root import SystemScores
from esteq.solve.root import Root

_SAME_WEIGHT = 1e-5  # relative; one fit may have read the weights in single precision, or rounded
_JUMPS = (
    "psi jumps as the given estimates move. Use a plain sandwich, such as 'HC0' or 'CR1', or a Bootstrap."
)
_NO_REFITS = (
    "what was given is a function of earlier parameters, or is undetermined. Give the fit itself and compute the "
    "function in psi, or use a sandwich."
)


class JointRows:
    """The rows of the steps of one or more groups, each group after the last.

    `size` rows are numbered: all that were given to any step. Those that some step has are the joint rows.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        for step in steps:
            step.require_rows()
        self.steps, sizes = steps, dict[object, int]()
        for step in steps:
            own = step.sampled.given.n if step.rows is None else int(step.rows.max()) + 1
            sizes[step.group] = max(sizes.get(step.group, 0), own)
        self._starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        self.size = sum(sizes.values())
        self.notes: tuple[str, ...] = ()
        self.kept: Array | None = None  # the number of each joint row, unless that is its position
        self.data, self._own_rows = self._same_rows() or self._any_rows()

    def numbers(self, step: Step) -> Array:
        """The number of each row given to a step, or -1."""
        start, numbers = self._starts[step.group], step.numbers
        return np.where(numbers < 0, -1, numbers + start) if start else numbers

    def _is_whole(self, step: Step) -> bool:
        return step.rows is None and step.sampled.given.n == self.size

    def _same_rows(self) -> tuple[Data, list[Array | None]] | None:
        """The usual case, in which every step has the same rows in the same order."""
        first = self.steps[0]
        data = first.influence.data
        for step in self.steps:
            own = step.influence.data
            pairs: Any = (step.sampled.kept, first.sampled.kept), (own.kept, data.kept), (own.freq, data.freq)
            if not (self._is_whole(step) and all(a is b or np.array_equal(a, b) for a, b in pairs)):
                return None
        self.kept = first.sampled.kept
        weights = next((w for step in self.steps if (w := step.influence.data.weights) is not None), None)
        joint = Data(Rows(data.n, data.rows.index), weights, data.freq, chosen=data.kept)
        return joint, [None] * len(self.steps)

    def _any_rows(self) -> tuple[Data, list[Array | None]]:
        """The joint rows, and each step's own row in each of them. A row has the weight that some step gives it."""
        present, weights = np.zeros(self.size, bool), np.zeros(self.size)
        own_rows, copies = np.full((len(self.steps), self.size), -1), []
        for step, own in zip(self.steps, own_rows, strict=True):
            data, numbers = step.influence.data, step.stored(self.numbers(step))
            present[numbers[numbers >= 0]] = True
            counted = data.counted
            own[numbers[counted]] = counted
            if data.weights is None:
                weights[numbers[counted]] += weights[numbers[counted]] == 0
            else:
                weights[numbers[counted]] = data.weights[counted]
            copies.append(own >= 0 if data.freq is None else np.where(own >= 0, data.freq[own], 0))
        kept, freq = np.flatnonzero(present), None
        if any(step.influence.data.freq is not None for step in self.steps):
            kept, freq, own_rows = self._by_copies(kept, np.array(copies, float)[:, kept], own_rows[:, kept])
        elif len(kept) < self.size:
            own_rows = own_rows[:, kept]
        self.kept, weights = None if len(kept) == self.size and present.all() else kept, weights[kept]
        index = next((s.sampled.given.index for s in self.steps if self._is_whole(s)), None)
        rows = Rows(len(kept), None if index is None else index[kept])
        units = None if self.units is None else self.units[kept]
        return Data(rows, None if (weights == 1).all() else weights, freq, units), [*own_rows]

    def _by_copies(self, kept: Array, copies: Array, own_rows: Array) -> tuple[Array, Array, Array]:
        """Where a row has more copies in one step than in another, the further copies make a further joint row."""
        done, layers = np.zeros(len(kept)), list[tuple[Array, Array, Array]]()
        while not layers or (copies > done).any():
            has = copies > done
            rows = np.flatnonzero(has.any(axis=0)) if layers else np.arange(len(kept))
            level = np.where(has.any(axis=0), np.where(has, copies, np.inf).min(axis=0), done)
            layers.append((kept[rows], (level - done)[rows], np.where(has, own_rows, -1)[:, rows]))
            done = level
        if len(layers) > 1:
            self.notes = (
                "Where a row has a different freq in two fits, the fewer copies are taken to be among the more.",
            )
        numbers, freq, own = (np.concatenate(part, axis=-1) for part in zip(*layers, strict=True))
        return numbers, freq, own

    @cached_property
    def units(self) -> Array | None:
        """The unit of each numbered row, if some unit has several."""
        if all(step.units is None for step in self.steps):
            return None
        units = np.arange(self.size)  # a row that is in no such unit is one by itself
        for steps in grouped(step for step in self.steps if step.units is not None):
            first = units.max() + 1
            for step in steps:
                has = (numbers := self.numbers(step)) >= 0
                units[numbers[has]] = first + np.asarray(step.units)[has]
        return units

    def has_one_weight(self) -> bool:
        """Whether the joint rows' weights are all one step's, or else are those of every step that has the row."""
        joint = np.ones(self.data.n) if self.data.weights is None else self.data.weights
        agree = []
        for step, rows in zip(self.steps, self._own_rows, strict=True):
            data = step.influence.data
            own = np.ones(data.n) if data.weights is None else data.weights
            own = own if rows is None else np.where(rows < 0, 0, own[rows])
            same = np.isclose(own, joint, rtol=_SAME_WEIGHT, atol=0)
            if same.all():
                return True
            agree.append(same[own > 0].all())
        return all(agree)

    def is_in_order(self) -> bool:
        """Whether every step's rows come in the order of their numbers."""
        return all(step.rows is None or (np.diff(step.counted(step.rows)) > 0).all() for step in self.steps)

    # Columns.

    def column(self, supplied: Supplied, what: str) -> Any:
        """One value for each numbered row, from the columns of some of the steps."""
        steps = [step for step in self.steps if step.token in supplied]
        columns = [supplied[step.token] for step in steps]
        if steps and all(self._is_whole(step) and len(supplied[step.token]) == self.size for step in steps):
            first, *others = (as_series(column, what) for column in columns)
            if all(first.equals(other) for other in others) and not first.hasnans:
                return first
        found, labels = coded(columns or [np.zeros(0)], what)
        codes, source = np.full(self.size, -1), np.zeros(self.size, int)
        for place, (step, own) in enumerate(zip(steps, found, strict=False)):
            own, numbers = on_given(step, own), self.numbers(step)
            rows = np.flatnonzero((own >= 0) & (numbers >= 0))
            before = codes[numbers[rows]]
            if (differs := (before >= 0) & (before != own[rows])).any():
                row = rows[differs.argmax()]
                ours, theirs = labels[[own[row], codes[numbers[row]]]].tolist()
                raise InputError(
                    f"{what} is {ours!r} in {step.sampled.given.label(int(row))} of {step.name!r}, but {theirs!r} for "
                    f"the same unit in {steps[source[numbers[row]]].name!r}. {RESTATE}"
                )
            codes[numbers[rows]], source[numbers[rows]] = own[rows], place
        if self.units is not None and (codes < 0).any():  # a row takes its unit's value
            of_unit = np.full(self.units.max() + 1, -1)
            of_unit[self.units[codes >= 0]] = codes[codes >= 0]
            codes = np.where(codes < 0, of_unit[self.units], codes)
            if what == "cluster" and len(np.unique(codes[codes >= 0])) == np.count_nonzero(of_unit >= 0):
                # The clusters are the units, so the other units are clusters too.
                return as_series(self.units, what)
        for step in self.steps:
            if (lacking := codes[step.counted(self.numbers(step))] < 0).any():
                row = step.counted(np.arange(step.sampled.given.n))[lacking.argmax()]
                raise InputError(
                    f"{what} is not known for {lacking.sum():,} rows of {step.name!r}, the first of which is "
                    f"{step.sampled.given.label(int(row))}. {RESTATE}"
                )
        return decoded(codes, labels)

    def for_step(self, step: Step, column: Any) -> Any:
        """From a value for each numbered row, one for each row given to a step, under its index."""
        column = as_series(column, "the column")
        if not self._is_whole(step):
            column = column.reindex(self.numbers(step))
        index = step.sampled.given.index
        return column.reset_index(drop=True) if index is None else column.set_axis(index)

    # The influence.

    @cached_property
    def influence(self) -> JointInfluence:
        places = {step.token: place for place, step in enumerate(self.steps)}
        parts = [
            Part(step.name, step.influence, rows, step.given and _feed(step, step.given, places))
            for step, rows in zip(self.steps, self._own_rows, strict=True)
        ]
        return JointInfluence(parts, self.data)


def _feed(step: Step, given: Given, places: Mapping[Any, int]) -> Feed | None:
    """What a step was given by others of these steps. Whatever else it was given is held at its estimate."""
    tangents = {places[token]: matrix for token, matrix in given.tangents.items() if token in places}
    if not tangents:
        return None
    if given.places is None:
        return Feed(given.slopes, tangents, None, None, {})
    root = step.origin._root
    lacks = {} if given.smooth else dict.fromkeys((Need.DERIVATIVES, Need.LEVERAGE), _JUMPS)
    moving = np.flatnonzero(np.any([matrix.any(axis=1) for matrix in tangents.values()], axis=0)).tolist()
    sources = [given.sources[value] for value in moving]
    if None in sources:
        lacks[Need.REFITS] = _NO_REFITS
    copies = [
        (given.places[value], places[s[0]], s[1]) for value, s in zip(moving, sources, strict=True) if s
    ]
    wide = SystemScores(widened(root, given.places), root.params) if given.smooth else None
    read = given.places[given.slopes.any(axis=0)]
    return Feed(given.slopes, tangents, wide, partial(_refit, root, copies, read), lacks)


def _refit(
    root: Root,
    copies: Sequence[tuple[int, int, int]],
    read: Array,
    multipliers: Array,
    earlier: Mapping[int, Array],
) -> Array:
    """Each of `copies` is the place of a given value, and the earlier part and parameter that it is.

    ψ depends on the places that are `read`. Any other may be undetermined, as a rare level's dummy often is.
    """
    start = root.params.copy()
    for place, part, source in copies:
        start[place] = earlier[part][source]
    if np.isnan(start[read]).any():
        raise ConvergenceError("An estimate that it is given is undetermined in this replicate.")
    return solved_again(root, np.where(np.isnan(start), root.params, start), multipliers)
