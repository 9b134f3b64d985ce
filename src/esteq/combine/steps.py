"""What joined estimates are made of: fits, and estimates that are known only by their covariance."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.variance import NotEstimable, Variance
from esteq.data.params import Layout, Part
from esteq.errors import InputError
from esteq.influence.base import Influence
from esteq.influence.joint import spans_of
from esteq.results.derived.drift import Drift
from esteq.results.estimate import Estimate
from esteq.results.kinds.sampled import Sampled, sampled_of
from esteq.results.variances import Published

Token = Any  # equal in every copy of a step


class Given(NamedTuple):
    """How a step depends on m values from earlier steps."""

    slopes: Array  # (k, m): the derivative of its directions in those values
    tangents: Mapping[Token, Array]  # their (m, k) derivative in each earlier step's directions
    places: Array | None  # where they are among its own parameters, if it can be solved again with others
    sources: Sequence[tuple[Token, int] | None]  # the earlier parameter that each one is, if it is one
    smooth: bool = True  # whether its equations are differentiable in them


@dataclass(frozen=True, eq=False)
class Step:
    """One fit, with what has been said about its rows; or else a `known` covariance."""

    name: str
    token: Token
    k: int  # its directions
    drift: Drift | None  # for the causes of its undetermined directions
    origin: Any = None  # the result that has the influence values
    sampled: Any = None  # its `Sampled`
    known: Variance | None = None
    covariance: Any = None  # whose columns have a value for each of its rows, as given or as kept
    declared: Covariance | None = None  # the last one that declared dependence
    labels: object = None  # shared by steps whose clusters were stated in one call, so their labels agree
    rivals: tuple[Step, ...] = ()  # other copies of it, which declare dependence too
    given: Given | None = None
    # Steps of one group share a numbering of rows, and of units if some have several rows.
    group: object = field(default_factory=object)
    rows: Array | None = None  # the number of each row given, or -1; None if that is its position
    units: Array | None = None
    by_label: bool = False  # whether its rows were paired by their index labels

    @property
    def influence(self) -> Influence:
        return self.origin._influence

    @property
    def undetermined(self) -> int:
        return 0 if self.drift is None else len(self.drift.causes)

    @property
    def numbers(self) -> Array:
        return np.arange(self.sampled.given.n) if self.rows is None else self.rows

    @property
    def mark(self) -> bytes:
        """What tells it from other steps after its token is lost, as in a pool or a pickle."""
        if isinstance(self.known, Published):
            return self.known.identity
        if self.known is not None:
            return hashlib.sha256(self.known.matrix.tobytes()).digest()
        # Two samples of counts may have one estimate, but not in the same rows.
        fitted = np.r_[self.influence.params, self.sampled.given.n]
        rows = [glimpse.rows for glimpse in getattr(self.influence.source, "glimpses", ())]
        return hashlib.sha256(b"".join(x.tobytes() for x in [fitted, *rows])).digest()

    @property
    def rests_on(self) -> set[bytes]:
        """The marks of the steps that are hidden in its known covariance."""
        return set() if self.known is None else set(self.known.rests_on)

    def under(self, covariance: Covariance, labels: object = None) -> Step:
        step = replace(self, covariance=covariance, rivals=())
        return replace(step, declared=covariance, labels=labels) if covariance.declares_dependence else step

    def require_rows(self) -> None:
        """Refuse to pair rows that are not in memory."""
        instead = 'Fit their equations as one psi, or pass units="independent" if they share no unit.'
        self.influence.data.require_all_rows("Joining fits", "it pairs their rows", instead)

    def stored(self, values: Array) -> Array:
        """From a value for each row given, those of the rows that its influence has."""
        sampled: Sampled = self.sampled
        return values if sampled.kept is None else values[sampled.kept]

    def counted(self, values: Array) -> Array:
        """Likewise, those of the rows that count."""
        kept = self.influence.data.kept
        return self.stored(values) if kept is None else self.stored(values)[kept]


class Member(NamedTuple):
    """An estimate whose contrasts are in the directions of these steps, end to end."""

    estimate: Estimate
    steps: tuple[Step, ...]
    own: Token = None  # the step whose rows the user thinks of as the estimate's, if there is one

    @property
    def fitted(self) -> list[Step]:
        return [step for step in self.steps if step.known is None]

    @property
    def tangents(self) -> Array:
        """The derivative of its estimates in those directions."""
        return self.estimate._tangents[:, : self.estimate._contrast.shape[1]]

    @property
    def moves(self) -> Array:
        """The change in its working values along each undetermined direction of its steps."""
        drift = self.estimate._drift
        return np.zeros((len(self.estimate.params), 0)) if drift is None else drift.moves

    def widened(self, matrix: Array, steps: Sequence[Step], size: str = "k") -> Array:
        """A matrix with columns for each of its own steps, with zeros for the others among `steps`."""
        wide = np.zeros((len(matrix), sum(getattr(step, size) for step in steps)))
        wide[:, places_of(self.steps, steps, size)] = matrix
        return wide

    def sources(self) -> list[tuple[Token, int] | None]:
        """For each estimate, the step and the position of the parameter that it is, unless it is none."""
        found: dict[tuple[float, bytes], tuple[Token, int]] = {}

        def key(value: float, tangent: Array) -> tuple[float, bytes]:
            return value, (tangent + 0.0).tobytes()  # the sum turns −0 into 0

        for step in self.fitted:
            basis = Member(self.estimate, (step,)).widened(step.influence.basis, self.steps)
            for place, pair in enumerate(zip(step.influence.params, basis, strict=True)):
                found[key(*pair)] = step.token, place
        return [found.get(key(*pair)) for pair in zip(self.estimate._point, self.tangents, strict=True)]


def given_tokens(steps: Iterable[Step]) -> set[Token]:
    """Those of the steps that a later one was given."""
    return {token for step in steps if step.given for token in step.given.tangents}


def earlier_marks(steps: Sequence[Step]) -> tuple[bytes, ...]:
    """The marks of every estimate that one of these steps was given, however long ago."""
    given = given_tokens(steps)
    with_errors = (step for step in steps if step.known is None or step.known.matrix.any())
    marks = {step.mark for step in with_errors if step.token in given}
    return tuple(sorted(marks.union(*(step.rests_on for step in steps))))


def spans_by_token(steps: Sequence[Step], size: str = "k") -> dict[Token, slice]:
    spans = spans_of([getattr(step, size) for step in steps])
    return {step.token: span for step, span in zip(steps, spans, strict=True)}


def places_of(some: Sequence[Step], steps: Sequence[Step], size: str = "k") -> Array:
    """Where the directions of some steps are, among those of all."""
    spans = spans_by_token(steps, size)
    return np.r_[tuple(spans[step.token] for step in some)]


def grouped(steps: Iterable[Step]) -> list[list[Step]]:
    """The steps that have rows, in the groups that share units."""
    groups: dict[object, list[Step]] = {}
    for step in steps:
        if step.known is None:
            groups.setdefault(step.group, []).append(step)
    return list(groups.values())


def connected(steps: Sequence[Step], links: Iterable[Collection[Token]]) -> list[list[Step]]:
    """The sets of steps that a chain of links joins, in the order of the steps."""
    sets = {step.token: {step.token} for step in steps}
    for link in links:
        met = set().union(*(sets[token] for token in link))
        sets |= dict.fromkeys(met, met)
    distinct_sets = {id(tokens): tokens for tokens in sets.values()}.values()
    return [[step for step in steps if step.token in tokens] for tokens in distinct_sets]


def step_of(name: str, origin: Any) -> Step:
    """The step of a fit, or of another estimate that has influence values."""
    influence = origin._influence
    token = influence.source or influence
    if isinstance(origin._errors, str):
        return _without_errors(name, token, origin)
    sampled = sampled_of(origin)

    def on_known_rows(covariance: Any) -> Any:
        """Another library's model may have columns for dropped rows whose labels are lost."""
        columns = (
            {} if covariance is None or getattr(origin, "_foreign", None) is None else covariance.columns
        )
        if all(len(values) <= sampled.given.n for values in columns.values()):
            return covariance
        return covariance.with_columns({role: origin._foreign.column(x) for role, x in columns.items()})

    return Step(
        name, token, influence.k, origin._drift, origin, sampled,
        covariance=on_known_rows(origin._covariance), declared=on_known_rows(origin._declared),
    )  # fmt: skip


def known_step(name: str, variance: Variance, drift: Drift | None) -> Step:
    """The step of an estimate that is known only by its covariance."""
    token = variance.identity if isinstance(variance, Published) else variance
    return Step(name, token, len(variance.matrix), drift, known=variance)


def _without_errors(name: str, token: Token, estimate: Estimate) -> Step:
    k = estimate._contrast.shape[1]
    hidden = NotEstimable(np.zeros((k, k)), np.eye(k), str(estimate._errors))
    withheld = Variance(np.eye(k), "withheld", "withheld").without(hidden)
    return Step(name, token, k, estimate._drift, estimate, known=withheld)


def member_of(name: str, estimate: Estimate) -> Member:
    origin: Any = estimate._origin
    if origin is None:
        if isinstance(errors := estimate._errors, str):
            return Member(estimate, (_without_errors(name, object(), estimate),))
        return Member(estimate, (known_step(name, errors, estimate._drift),))
    # An estimate from a pickle may have been stored in other directions than its fit has now.
    if hasattr(type(origin), "_steps"):
        current = origin._revived()
        named = [
            replace(step, name=name if step.token is current._own else f"{name}.{step.name}")
            for step in current._steps
        ]
        steps, own = tuple(named), current._own
    else:
        is_current = np.array_equal(origin._influence.basis[: len(origin.params)], origin._contrast)
        current = origin if is_current else origin.with_cov(origin._covariance)
        steps = (step_of(name, current),)
        own = steps[0].token
    return Member(estimate if current is origin else estimate._following(current), steps, own)


def members_of(estimates: Any, what: str) -> dict[str, Member]:
    if not (isinstance(estimates, Mapping) and estimates):
        raise InputError(
            f'{what} takes a dict of esteq results by name, such as {{"first": a, "second": b}}.'
        )
    for key, estimate in estimates.items():
        if not (isinstance(key, str) and key):
            raise InputError(
                f"The keys of {what} name its estimates, so they must be text; got {key!r}. Use str(key)."
            )
        if not isinstance(estimate, Estimate):
            raise InputError(
                f"{key!r} is a {type(estimate).__name__}, but {what} takes results of esteq. Use esteq.sandwich(model) "
                "for another library's model, and esteq.Estimate.from_cov for numbers with a known covariance."
            )
    return {key: member_of(key, estimate) for key, estimate in estimates.items()}


def distinct(members: Iterable[Member]) -> list[Step]:
    """Each step once, after those that it was given. Of two copies, one that declares dependence is kept."""
    steps: dict[Token, Step] = {}
    for step in (step for member in members for step in member.steps):
        first = steps.setdefault(step.token, step)
        if step is first or step.known is not None or not step.covariance.declares_dependence:
            continue
        if first.covariance.declares_dependence:
            steps[step.token] = replace(first, rivals=(*first.rivals, step))
        else:
            steps[step.token] = replace(
                first, covariance=step.covariance, declared=step.declared, labels=step.labels
            )
    return list(steps.values())


def parts_under(key: str, estimate: Estimate, start: int) -> list[Part]:
    """An estimate's structure as one branch of a larger one. A plain vector also answers to its names."""
    layout: Layout = estimate._layout
    first = layout.parts[0]
    if not first.path and len(first.shape) == 1 and first.labels is None:
        return [Part((key,), start, first.shape, estimate.names)]
    return [replace(part, path=(key, *part.path), start=part.start + start) for part in layout.parts]


def transfer_of(steps: Sequence[Step]) -> Array:
    """The move of every direction when one step's own error moves one of its directions."""
    spans = spans_by_token(steps)
    transfer = np.eye(sum(step.k for step in steps))
    for step in steps:
        if given := step.given:
            for token in (token for token in given.tangents if token in spans):
                transfer[spans[step.token]] += given.slopes @ given.tangents[token] @ transfer[spans[token]]
    return transfer
