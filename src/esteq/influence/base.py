"""`Influence`: all that a covariance sees of an estimate."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.groups import Groups
from esteq.influence.scores import Scores
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import scale_rows
from esteq.linalg.subspace import Undetermined


class Need(Enum):
    """What a covariance may need beyond the scores, in the words of its refusal."""

    DERIVATIVES = "the effect of each unit on the estimates to be smooth"
    LEVERAGE = "the leverage of each row"
    REFITS = "to fit again with other weights"
    MODEL = "the model behind the estimates"


class Sample(NamedTuple):
    """The bread and the meat of some of the rows, scaled up to the whole."""

    bread: Array
    meat: Array


class Domain(NamedTuple):
    """A model's statement that some parameters rest on these rows alone, as an arm's mean does.

    Scores cannot always show it: those of one treated row are the same as those of one event.
    """

    rows: Array  # their positions among the stored rows
    parameters: Array  # positions among the user's
    reason: str  # why the errors are withheld, if the rows turn out to be one unit


class SelfFitted(NamedTuple):
    """The directions that single units determine, as `cov.self_fitted` defines them."""

    right: Array  # (k, d): the directions v
    left: Array  # (k, d): the contrasts c with cᵀH_g = cᵀ, which rest on g alone
    units: Array  # their codes, or the positions of rows
    design: Any = None  # the matrix whose leverage this is, if not ψ's; it may have more than k columns


class Component(NamedTuple):
    """Another influence, whose error is part of this one's. A contrast c is `c @ loading` of the other."""

    influence: Influence
    loading: Array
    own: Callable[[Array], Array] | None = None  # takes a column to its rows, unless they are the same
    span: slice | None = None  # its equations and directions, where they are among this one's
    rest: Array | None = None  # the variance from elsewhere, where that may outweigh what it cannot tell


class Influence:
    """Estimates whose error is about `basis @ inverse @ Σψ`.

    The matrices are sums over rows, in k working equations and directions. A contrast c of the p
    parameters is `c @ basis` there.

    This class has scores and nothing more. A subclass that can do more overrides the methods for that,
    and leaves the ability out of `lacks`.
    """

    # Why each ability is absent, as the end of "HC3 needs the leverage of each row, but ...".
    lacks: Mapping[Need, str] = dict.fromkeys(Need, "only influence values are known. Use a plain sandwich.")
    withheld: str | None = None  # why no estimate has a valid error
    undetermined: tuple[Undetermined, ...] = ()  # directions that are left out of `basis`
    not_estimable: tuple[tuple[Array, Array, str], ...] = ()  # any known so far, as in `cov.variance`
    domains: Sequence[Domain] = ()
    components: Sequence[Component] = ()
    parts: Sequence[Any] = ()  # if it joins fits, the `joint.Part` of each component
    source: Any = None  # what the model's own covariance is computed from
    leverage_is_cheap = False  # whether the blocks' factors cost no more than a few Jacobians
    # Where leverage does not show them, as with absorbed effects: a search by groups, gap and grouped scores.
    find_self_fitted: Callable[[Groups | None, float, Scores], SelfFitted | None] | None = None

    def __init__(
        self, scores: Scores, params: Array, basis: Array, bread: Array, inverse: Array, total: Array
    ) -> None:
        self.scores, self.params, self.basis = scores, params, basis
        self.bread, self.inverse, self.total = bread, inverse, total

    @cached_property
    def meat(self) -> Array:
        return self.scores.outer()

    @cached_property
    def plain(self) -> Array:
        """The plain sandwich, HC0."""
        return self.sandwich(self.meat)

    @property
    def data(self) -> Data:
        return self.scores.data

    @property
    def k(self) -> int:
        return len(self.inverse)

    def sandwich(self, meat: Array) -> Array:
        """A⁻¹MA⁻ᵀ."""
        return Bread(self.bread, self.inverse).sandwich(meat)

    def magnitude(self) -> Array:
        """The size of the estimates in each direction, to which their rounding is proportional."""
        return abs(to_directions(self.basis)) @ abs(self.params)

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        """Refuse rows that depend on one another, unless inside the groups whose codes `units` gives."""

    def samples(self) -> tuple[Sample, ...]:
        """Two samples with no row in common, where they are far cheaper than every row's own Jacobian."""
        return ()

    def unseen(self, groups: Groups, totals: Array) -> list[tuple[Array, Array, str]]:
        """Any noise that only the model knows these groups' totals to hide: the variances seen and unseen, and why."""
        return []

    def widened(self, covariance: Any) -> Any:
        """The same with further directions, if this covariance needs the leverage of absorbed parameters."""
        return None

    def may_be_gradient(self) -> bool:
        """False if equations that have been partialled out of these show that ψ is none, however it is recombined."""
        return True

    def design(self) -> Any:
        """Where rows have no Jacobians, a matrix whose leverage stands in for theirs, if there is one.

        It has the rows that count, and a column for each direction, perhaps followed by others.
        """
        return None

    def at(self, params: Array) -> Influence | None:
        """The same equations at other parameters, where they are smooth and can be had. It cannot refit."""
        ones = np.ones(self.data.n)
        if (scores := self.scores.moved(params, ones)) is None or (bread := scores.bread(ones)) is None:
            return None
        total = scores.reduce(lambda block: scale_rows(block.scores, block.freq).sum(axis=0))
        moved = Influence(scores, params, self.basis, bread, Bread(bread).inverse, total)
        moved.lacks = dict.fromkeys((Need.REFITS, Need.MODEL), "this is no root.") | dict(self.lacks)
        moved.leverage_is_cheap = self.leverage_is_cheap
        return moved

    # Need.REFITS

    @property
    def deletion_is_linear(self) -> bool:
        """Whether a unit's leverage and score say exactly what deleting it does."""
        return False

    def refits(
        self, multipliers: Callable[[int], Array], count: int, workers: int | None, label: str
    ) -> tuple[Array, dict[int, str]]:
        """The (count, p) estimates when the stored rows count `multipliers(replicate)` times.

        Multipliers of an integer type are numbers of copies, and floats are weights. Cox's ties tell them apart.
        A parameter that a replicate leaves undetermined is NaN. So is every parameter of a replicate that
        has no root, and the dict then says why.
        """
        raise NotImplementedError

    def bounds(self) -> Array:
        """(2, p): the user's lower and upper bounds on the parameters."""
        return np.outer([-np.inf, np.inf], np.ones(len(self.params)))

    # Need.MODEL

    def information(self) -> Array | str:
        """A⁻¹ as a covariance, where ψ can be the gradient of an objective; or why it cannot."""
        return "Only influence values are known."


def to_directions(basis: Array) -> Array:
    """The matrix that takes a change in the user's parameters to the directions of a basis."""
    free, back = basis.any(axis=1), np.zeros(basis.T.shape)
    basis = basis[free]
    square = len(basis) == basis.shape[1]
    back[:, free] = np.linalg.inv(basis) if square else np.linalg.solve(basis.T @ basis, basis.T)
    return back
