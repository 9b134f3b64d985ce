"""The influence of several estimates together: that of their equations stacked, without solving them again.

Each part has its own rows, equations and directions. A joint row has the scores of each part that has it, and
zeros for the others. The bread is block diagonal, but for the blocks below it where one part was given the
estimates of another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, combinations
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.passes import Factors
from esteq.data.base import Data, Span
from esteq.data.groups import Groups, Totals
from esteq.data.rows import is_nested
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Component, Influence, Need, Sample
from esteq.influence.root import CHEAP_FACTORS, SystemScores
from esteq.influence.scores import BLOCK_NUMBERS, Reader, Scores
from esteq.influence.values import SpanBlock, each_refit
from esteq.limits import require_memory
from esteq.linalg.matrices import scale_rows
from esteq.system.pool import map_sum

_NO_MODEL = "no one model describes several fits. Use a sandwich, such as 'HC0'."


class Feed(NamedTuple):
    """How a part depends on m values that it was given."""

    slopes: Array  # (k, m): the derivative of its directions in those values
    tangents: Mapping[int, Array]  # their (m, k) derivative in each earlier part's directions, by position
    wide: SystemScores | None  # its equations, differentiated along its own directions and then the m values
    refit: Callable[[Array, Mapping[int, Array]], Array] | None  # from multipliers and the earlier estimates
    lacks: Mapping[Need, str]


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    influence: Influence
    rows: Array | None  # its own row in each joint row, or -1; None if they are the same rows
    feed: Feed | None = None

    @property
    def differentiated(self) -> Scores:
        """Its scores, with derivatives in its own directions and then in any values that it was given."""
        return (self.feed and self.feed.wide) or self.influence.scores

    def own(self, values: Array, fill: float = 0) -> Array:
        """A column of the joint rows, on this part's."""
        if self.rows is None:
            return values
        own, has = np.full(self.influence.data.n, fill, values.dtype), self.rows >= 0
        own[self.rows[has]] = values[has]
        return own

    def multipliers(self, joint: Array, freq: Array | None) -> Array:
        """The same for weights. A row whose copies lie in several joint rows gets their mean."""
        own = self.influence.data.freq
        if self.rows is None or freq is None or own is None:
            return self.own(joint, 1)
        has = self.rows >= 0
        means = np.bincount(self.rows[has], (joint * freq)[has], len(own)) / np.maximum(own, 1)
        return means.astype(joint.dtype) if (means % 1 == 0).all() else means  # copies stay copies


def block_diagonal(matrices: Sequence[Array]) -> Array:
    from scipy.linalg import block_diag

    return np.asarray(block_diag(*matrices))


def spans_of(sizes: Sequence[int]) -> list[slice]:
    """The places of blocks of these sizes, end to end."""
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


class _Block(SpanBlock):
    """Some joint rows."""

    def __init__(self, scores: JointScores, readers: Sequence[Reader], span: Span) -> None:
        self._joint, self._readers = scores, readers
        super().__init__(span)
        self._size = self._rows.stop - self._rows.start if isinstance(self._rows, slice) else len(self._rows)
        self.pieces = [self._piece(*pair) for pair in zip(scores.parts, readers, strict=True)]

    def _own_rows(self, part: Part) -> tuple[Any, Any]:
        """Where in this block the part has rows, and which those are. The second is None if it has none."""
        if part.rows is None:
            return slice(None), self._rows
        has = (own := part.rows[self._rows]) >= 0
        return (slice(None), own) if has.all() else (has, own[has] if has.any() else None)

    def _piece(self, part: Part, reader: Reader) -> Array:
        places, rows = self._own_rows(part)
        if isinstance(places, slice):
            return reader.scores(rows)
        piece = np.zeros((self._size, part.influence.k))
        if rows is not None:
            piece[places] = reader.scores(rows)
        return piece

    @cached_property
    def scores(self) -> Array:
        return np.hstack(self.pieces)

    @cached_property
    def factors(self) -> Factors:
        joint, found = self._joint, []
        for place, (part, reader) in enumerate(zip(joint.parts, self._readers, strict=True)):
            here, rows = self._own_rows(part)
            if rows is not None:
                found.append((place, here, reader.factors(rows)))
        ranks = [len(factors.left) for *_, factors in found]
        shape = sum(ranks), self._size, joint.spans[-1].stop
        require_memory(2 * int(np.prod(shape)), "The leverage of these fits together", "Use 'HC1' or 'CR1'.")
        left, right, predictors = np.zeros(shape), np.zeros(shape), np.zeros(shape[:2])
        for terms, (place, here, factors) in zip(spans_of(ranks), found, strict=True):
            left[terms, here, joint.spans[place]], predictors[terms, here] = factors.left, factors.predictors
            right[terms, here] = joint.chained(place, factors.right)
        return Factors(left, right, predictors)


class JointScores(Scores):
    def __init__(self, parts: Sequence[Part], data: Data) -> None:
        self.parts, self.spans = parts, spans_of([part.influence.k for part in parts])
        count = sum(min(part.influence.k, part.influence.scores.k) for part in parts)
        super().__init__(data, self._reduce, count)
        self._meat: Array | None = None

    def domains(self, count: int) -> Array:
        def of_part(part: Part) -> Array:
            own = part.influence.scores.domains(part.influence.k)
            return own if part.rows is None else own[part.rows] & (part.rows >= 0)[:, None]

        return np.hstack([*map(of_part, self.parts)])

    def chained(self, place: int, slopes: Array) -> Array:
        """Derivatives in the directions of all the parts, from those of one part's `differentiated` scores."""
        part, joint = self.parts[place], np.zeros((*slopes.shape[:-1], self.spans[-1].stop))
        joint[..., self.spans[place]], in_given = np.split(slopes, [part.influence.k], axis=-1)
        for earlier, tangents in part.feed.tangents.items() if part.feed else ():
            joint[..., self.spans[earlier]] = in_given @ tangents
        return joint

    def _reduce(self, f: Callable[..., Any], *aligned: Any) -> Any:
        """The first pass also finds the meat between the parts, each of which knows its own already."""
        readers, k = [part.differentiated.reader() for part in self.parts], self.spans[-1].stop
        pairs = list(combinations(range(len(self.parts)), 2)) if self._meat is None else []

        def task(span: Span) -> tuple[Any, ...]:
            block = _Block(self, readers, span)
            pieces, ones = block.pieces, np.ones(len(block.pieces[0]))
            counted = [scale_rows(piece, span.freq) for piece in pieces]
            return (
                f(block, *(None if a is None else a[span.rows] for a in aligned)),
                np.concatenate([ones @ values for values in counted]),
                np.concatenate([np.einsum("ij,ij->j", *two) for two in zip(counted, pieces, strict=True)]),
                *(counted[i].T @ pieces[j] for i, j in pairs),
            )

        result, total, squares, *products = map_sum(task, self.data.spans(max(2 * BLOCK_NUMBERS // k, 4 * k)))
        for part, span in zip(self.parts, self.spans, strict=True):
            try:
                part.influence.scores.require_same(total[span], squares[span])
            except InputError as error:
                raise InputError(f"{part.name!r}: {error}") from None
        if self._meat is None:
            meat, spans = block_diagonal([part.influence.meat for part in self.parts]), self.spans
            for (i, j), product in zip(pairs, products, strict=True):
                meat[spans[i], spans[j]], meat[spans[j], spans[i]] = product, product.T
            self._meat = meat
        return result

    def outer(self) -> Array:
        if self._meat is None:
            self._reduce(lambda block: None)
        assert self._meat is not None
        return self._meat

    def totals(self, *groupings: Groups) -> list[Array]:
        """Part by part, which spares joining their scores row by row."""
        self._require_room(max(groups.size for groups in groupings))

        def sums(block: _Block, *codes: Array) -> tuple[tuple[Totals, ...], ...]:
            pieces = [scale_rows(piece, block.freq) for piece in block.pieces]
            pairs = zip(codes, groupings, strict=True)
            return tuple(tuple(Totals(own, piece, groups.size) for piece in pieces) for own, groups in pairs)

        found = self._reduce(sums, *(groups.codes for groups in groupings))
        return [np.hstack([totals.result() for totals in each]) for each in found]

    def bread(self, multipliers: Array) -> Array | None:
        rows = []
        for place, part in enumerate(self.parts):
            own = part.differentiated.bread(part.multipliers(multipliers, self.data.freq))
            if own is None or (part.feed and not part.feed.wide):
                return None
            rows.append(self.chained(place, own))
        return np.vstack(rows)

    def moved(self, params: Array, multipliers: Array) -> Scores | None:
        parts, spans = [], spans_of([len(part.influence.params) for part in self.parts])
        for part, span in zip(self.parts, spans, strict=True):
            own, feed = part.multipliers(multipliers, self.data.freq), part.feed
            if (scores := part.influence.scores.moved(params[span], own)) is None or (feed and not feed.wide):
                return None
            if feed and feed.wide:
                feed = feed._replace(wide=SystemScores(feed.wide.system.reweighted(own), params[span]))
            influence = copy(part.influence)
            influence.scores = scores
            parts.append(replace(part, influence=influence, feed=feed))
        return _MovedScores(parts, self.data)

    def own_equations(self, count: int) -> Array:
        return block_diagonal([part.influence.scores.own_equations(part.influence.k) for part in self.parts])

    def deterministic(self, combinations: Array) -> Array:
        marks = np.ones(len(combinations), bool)
        for part, span in zip(self.parts, self.spans, strict=True):
            own = combinations[:, span]
            marks &= part.influence.scores.deterministic(own) | ~own.any(axis=1)
        return marks


class _MovedScores(JointScores):
    """Away from the estimates, the parts do not know their own meats."""

    def outer(self) -> Array:
        return Scores.outer(self)


class JointInfluence(Influence):
    """`data.units`, if any, are the units of which some part has several rows."""

    def __init__(self, parts: Sequence[Part], data: Data) -> None:
        scores, each = JointScores(parts, data), [part.influence for part in parts]
        self.parts, self.spans = parts, scores.spans
        bread, inverse = block_diagonal([x.bread for x in each]), block_diagonal([x.inverse for x in each])
        self.lacks = lacks = {Need.MODEL: _NO_MODEL}
        for place, (part, span) in enumerate(zip(parts, self.spans, strict=True)):
            if part.feed:  # its directions follow those of the earlier parts
                follows = scores.chained(
                    place, np.hstack([np.zeros_like(each[place].bread), part.feed.slopes])
                )
                bread[span] -= part.influence.bread @ follows
                inverse[span] += follows @ inverse
            for need, why in {**part.influence.lacks, **(part.feed.lacks if part.feed else {})}.items():
                lacks.setdefault(need, f"in {part.name!r}, {why}")
        params, total = np.concatenate([x.params for x in each]), np.concatenate([x.total for x in each])
        super().__init__(scores, params, block_diagonal([x.basis for x in each]), bread, inverse, total)
        self.leverage_is_cheap = self.k <= CHEAP_FACTORS and all(x.leverage_is_cheap for x in each)
        self._is_fed = any(part.feed for part in parts)
        self.components = [self._component(*pair) for pair in zip(parts, self.spans, strict=True)]

    def _component(self, part: Part, span: slice) -> Component:
        """A part's error moves its own directions, and those of any later part that was given it."""
        loading = self.inverse[:, span] @ part.influence.bread
        loading[span] = np.eye(part.influence.k)
        return Component(part.influence, loading, None if part.rows is None else part.own, span)

    def magnitude(self) -> Array:
        return np.concatenate([part.influence.magnitude() for part in self.parts])

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        data = self.data
        if data.units is not None:
            codes, rows = units(), slice(None) if data.kept is None else data.kept
            if codes is None or not is_nested(data.units[rows], codes[rows]):
                raise CovarianceError(
                    "Some units have several rows, which this covariance would treat as independent. Cluster by "
                    "the units, or by groups of whole units."
                )

        def own_units(part: Part) -> Array | None:
            return None if (codes := units()) is None else part.own(codes)

        for part in self.parts:
            try:
                part.influence.require_independent(partial(own_units, part))
            except CovarianceError as error:
                raise CovarianceError(f"{part.name!r}: {error}") from None

    def samples(self) -> tuple[Sample, ...]:
        """Those of the parts. The blocks between them are left out, since nothing that reads a sample needs them."""
        halves = zip(*(part.influence.samples() for part in self.parts), strict=False)
        return tuple(Sample(*map(block_diagonal, zip(*half, strict=True))) for half in halves)

    @property
    def deletion_is_linear(self) -> bool:
        return not self._is_fed and all(part.influence.deletion_is_linear for part in self.parts)

    def refits(
        self, multipliers: Callable[[int], Array], count: int, workers: int | None, label: str
    ) -> tuple[Array, dict[int, str]]:
        found: list[Array] = []
        failures: dict[int, str] = {}
        for part in self.parts:
            # The workers get this part alone, and what it was given.
            own = partial(_own_multipliers, Part("", part.influence, part.rows), multipliers, self.data.freq)
            if part.feed is None:
                estimates, failed = part.influence.refits(own, count, workers, label)
            else:
                refit = partial(_fed_refit, part.feed.refit, own, {i: found[i] for i in part.feed.tangents})
                estimates, failed = each_refit(refit, len(part.influence.params), count, workers, label)
            found.append(estimates)
            failures = {number: f"{part.name!r}: {why}" for number, why in failed.items()} | failures
        estimates = np.hstack(found)
        estimates[list(failures)] = np.nan
        return estimates, dict(sorted(failures.items()))

    def bounds(self) -> Array:
        return np.hstack([part.influence.bounds() for part in self.parts])

    def information(self) -> Array | str:
        each: list[Any] = [part.influence.information() for part in self.parts]
        if self._is_fed or any(isinstance(one, str) for one in each):
            return "These equations are not all the gradients of objectives."
        return block_diagonal(each)


def _own_multipliers(
    part: Part, multipliers: Callable[[int], Array], freq: Array | None, number: int
) -> Array:
    return part.multipliers(multipliers(number), freq)


def _fed_refit(
    refit: Any, multipliers: Callable[[int], Array], earlier: dict[int, Array], number: int
) -> Any:
    return refit(multipliers(number), {place: estimates[number] for place, estimates in earlier.items()})
