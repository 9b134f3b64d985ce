"""Which contrasts have an error that the scores can tell.

A sandwich or a resample learns a contrast's variance from how the units differ. Noise that the fit absorbs
makes no difference between them, so part of the variance is *unseen*. That part lies in a subspace, and a
contrast is withheld only if its part there is large beside the part that is seen. Each function here
gives those two quadratic forms, for one way in which noise is absorbed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.self_fitted import HIDDEN, SelfFitted, self_fitted_rows
from esteq.cov.variance import NEGLIGIBLE, NotEstimable, quadratic
from esteq.data.groups import Groups
from esteq.influence.base import Influence
from esteq.influence.scores import Block, Scores
from esteq.linalg.blocks import BlockTriangular, may_be_reducible
from esteq.linalg.bread import Bread, equilibrate
from esteq.linalg.matrices import gram
from esteq.linalg.tolerances import EPS, ROUNDING

# The most variance that may go unseen, as a share of that which is seen. A 95% interval then covers 89%:
# at a quarter it would cover 92%, and at 0.85 it would cover 85%.
TOLERATED = 0.5
# The unseen variance, as a multiple of any that is seen, where the data give no yardstick for it.
_NO_YARDSTICK = 1e8


class Units(NamedTuple):
    """Groups of rows that a covariance takes together."""

    noun: str  # "cluster"
    groups: Groups
    totals: Array  # of ψ in each


def alone(noun: str) -> str:
    """Why an error is withheld."""
    return (
        f"What one {noun} alone determines, as it does its own dummy and the intercept beside such dummies, "
        f"has no error that {noun}s can tell: the scores sum to zero within every {noun}."
    )


def in_rows(influence: Influence, gap: float, inflated: bool) -> tuple[NotEstimable, ...]:
    """What single rows absorb. A variance that is `inflated` by n/(n−k) makes up for some of it."""
    found = _carried_by_rows(influence)
    if (fitted := self_fitted_rows(influence, gap)) is None:
        return found
    first, *others = dict.fromkeys(np.sort(fitted.units).tolist())
    data = influence.data
    # A position within a partition would not identify the row.
    rows = (
        "some rows"
        if data.pass_cost
        else data.rows.label(first) + f" and {len(others):,} more" * bool(others)
    )
    reason = (
        f"The fit is exact in {rows}: such a row alone determines a parameter, as in a category of one, so the "
        "scores cannot tell its error. Merge the category, or use a model-based covariance."
    )
    absorbed = _absorbed(influence, influence.scores, fitted, None, reason)
    if inflated:  # by this factor for the parameters of those rows
        factor = 1 + len(fitted.units) / (data.nobs - influence.scores.k)
        absorbed = absorbed._replace(seen=absorbed.seen * (factor * (1 + TOLERATED) - 1) / TOLERATED)
    return *found, absorbed


def in_groups(
    influence: Influence, scores: Scores, units: Units, fitted: SelfFitted | None
) -> tuple[NotEstimable, ...]:
    """What single groups of the rows of `scores` absorb."""
    found = _carried(influence, units.totals, gram(units.totals), units.groups.size, units.noun)
    if fitted is None:
        return found
    return *found, _absorbed(influence, scores, fitted, units.groups, alone(units.noun))


# Units that fit themselves. Their noise cannot be seen, so a working model must say how large it is.


def _absorbed(
    influence: Influence, scores: Scores, fitted: SelfFitted, groups: Groups | None, reason: str
) -> NotEstimable:
    """Split a working covariance into its parts inside and outside the directions that units fit.

    For the gradient of an objective the working model is Var(ψᵢ) ∝ Aᵢ, which for least squares is equal
    variances. The split then depends on the design alone, and not on how it is coded.
    """
    k, X = influence.k, fitted.design
    bread = influence.bread if X is None else gram(X)
    inverse, multipliers = Bread(bread).inverse, _working_multipliers(scores, groups)
    working: Any = bread
    if multipliers is not None:
        kept = scores.data.kept
        working = (
            scores.bread(multipliers) if X is None else gram(X, multipliers[... if kept is None else kept])
        )
    inside = _projector(fitted, bread)
    outside = np.eye(len(inside)) - inside
    information = influence.information() if X is None else inverse
    if isinstance(information, str):
        seen = influence.sandwich(influence.meat)
        unseen = _unseen_in_stack(influence, working, inside, groups is None)
    else:
        seen = inverse @ working @ information
        unseen = inside @ seen @ inside.T
    # Outside, a contrast that lies wholly inside is left with rounding, which must not pass for a variance.
    seen = outside @ seen @ outside.T + np.diag(ROUNDING * abs(seen.diagonal()))
    return NotEstimable(seen[:k, :k], unseen[:k, :k] / TOLERATED, reason)


def _working_multipliers(scores: Scores, groups: Groups | None) -> Array | None:
    """Var(ψᵢ)/Aᵢ up to a constant, unless it is the same in every row.

    A sampling weight enters the variance twice. And a group of m rows has between 1 and m times the variance
    that independent rows would have, of which √m is the middle.
    """
    data = scores.data
    multipliers = data.weights if not data.pass_cost and data.has_sampling_weights else None
    if groups is not None:
        rows = ... if data.kept is None else data.kept
        sizes = np.bincount(groups.codes[rows], None if data.freq is None else data.freq[rows], groups.size)
        if np.ptp(sizes):
            multipliers = np.sqrt(sizes / sizes.mean())[groups.codes] * (
                1 if multipliers is None else multipliers
            )
    return multipliers


def _projector(fitted: SelfFitted, bread: Array) -> Array:
    """Onto the directions that units fit, along those that the other units determine."""
    if Bread(bread).is_symmetric:
        return fitted.right @ np.linalg.solve(fitted.right.T @ bread @ fitted.right, fitted.right.T @ bread)
    # In a stack, two eigenvectors can be all but parallel.
    scale = equilibrate(bread)[1]
    right, left = np.linalg.qr(fitted.right / scale[:, None]).Q, np.linalg.qr(fitted.left * scale[:, None]).Q
    return right @ np.linalg.lstsq(left.T @ right, left.T)[0] * scale[:, None] / scale


def _unseen_in_stack(influence: Influence, working: Array, inside: Array, by_rows: bool) -> Array:
    """Each block of a stack is taken for a gradient, with the dispersion that its other directions show."""
    bread, meat, k = influence.bread, influence.meat, influence.k
    blocks, noise, moved = BlockTriangular.of(bread), np.zeros((k, k)), np.zeros(k, bool)
    for equations, directions in blocks:
        count = round(np.trace(inside[np.ix_(directions, directions)]))
        if count < 1:
            continue
        moved[directions] = True
        signs = np.sign(bread[equations, directions])
        own = working[np.ix_(equations, directions)] * signs[:, None]
        shown = meat[np.ix_(equations, equations)] * np.outer(signs, signs)
        # A row that fits itself shows nothing, while the rows of such a group still differ.
        dispersions = np.sort(abs(np.linalg.eigvals(np.linalg.lstsq(own, shown)[0])))[count * by_rows :]
        dispersion = (
            dispersions.mean() if dispersions.any() else _without_yardstick(influence, own, directions)
        )
        size = np.sqrt(abs(own.diagonal()))
        values, vectors = np.linalg.eigh((own + own.T) / (2 * np.outer(size, size)))
        root = vectors * np.sqrt(dispersion * abs(values)) * (size * signs)[:, None]
        noise[np.ix_(equations, equations)] = root @ root.T
    effect = inside @ Bread(bread).inverse
    effect[~blocks.downstream(moved)] = 0  # there it is rounding
    return effect @ noise @ effect.T


def _without_yardstick(influence: Influence, own: Array, directions: Array) -> float:
    """A dispersion that withholds whatever these directions move."""
    variances = quadratic(influence.inverse, influence.meat)
    size = max(variances.max(), (influence.magnitude()[directions] ** 2).max()) or 1.0
    return float(_NO_YARDSTICK * size * abs(own.diagonal()).max())


# Units that carry whole equations, as the one treated unit carries Σ(a − p) and Σ(ay/p − μ). They have no
# special leverage, but deleting one would leave those equations without data.

# A unit carries an equation if the others hold no more of its sum of squares than they need to balance it:
# 1/G of it, or a few times that if they differ in size. With few units, chance could do as much.
_BALANCE, _MOST_FOR_OTHERS = 4, 0.2
_EXACT_BALANCE = 1.01  # what equal units hold, in units of 1/G, with room for an inexact root
_TAKES_PART = 0.25  # of the sum of squares in another equation
_CORRELATED = 0.05  # two such equations are more correlated than this: √(0.8·0.25) − √(0.2·0.75)
_CANCELLED = 0.01  # the square of a unit's net effect, over the squares of its effects through each block
_SWAMPS = 100  # what one value may be off by, as a multiple of its square, when nothing shows its noise


def _carried_by_rows(influence: Influence) -> tuple[NotEstimable, ...]:
    if not may_be_reducible(influence.bread):
        return ()
    squares = influence.meat.diagonal()
    live = ~influence.scores.deterministic(np.eye(influence.k))
    sizes = np.where(live, np.sqrt(squares), np.inf)
    if np.count_nonzero(abs(influence.meat) / sizes / sizes[:, None] > _CORRELATED) == live.sum():
        return ()
    samples = influence.samples()
    if samples and all((sample.meat.diagonal() >= HIDDEN * squares)[live].all() for sample in samples):
        return ()
    least = np.sqrt(1 - _MOST_FOR_OTHERS) * sizes

    def largest(block: Block) -> list[Array]:
        return [block.scores[(abs(block.scores) > least).any(axis=1)]]

    return _carried(
        influence, np.vstack(influence.scores.reduce(largest)), influence.meat, influence.data.nobs, "row"
    )


def _carried(
    influence: Influence, scores: Array, meat: Array, count: int, noun: str
) -> tuple[NotEstimable, ...]:
    """One unit's variance in one equation is the usual estimate, as for a single event. In two it is not.

    Their covariance then rests on one value, and has rank one: a ratio of the two seems to have no error.
    And where one feeds the other, as p does μ, the first absorbs the noise of the second.
    """
    if not (len(scores) and may_be_reducible(influence.bread)):
        return ()
    live = ~influence.scores.deterministic(np.eye(influence.k)) & (
        meat.diagonal() > NEGLIGIBLE * influence.meat.diagonal()
    )
    shares = scores**2 / np.where(live, meat.diagonal(), np.inf)
    carries = 1 - shares.max(axis=1) <= min(_BALANCE / count, _MOST_FOR_OTHERS)
    carries &= (shares > _TAKES_PART).sum(axis=1) > 1
    if not carries.any():
        return ()
    blocks, inverse = BlockTriangular.of(influence.bread), influence.inverse
    alike = noun == "row" and not influence.data.has_sampling_weights
    cancelled, absorbed = np.zeros((2, *inverse.shape))
    for score, share in zip(scores[carries], shares[carries], strict=True):
        carried = [equations for equations, _ in blocks if share[equations].max() > _TAKES_PART]
        if len(carried) < 2:
            continue
        effects = np.array([inverse[:, equations] @ score[equations] for equations in carried])
        net = effects.sum(axis=0)
        # A heavy tail can cancel by chance. Where rows are alike, an equation without data has no scatter at all.
        if not alike or 1 - share.max() <= _EXACT_BALANCE / count:
            cancelled += gram(effects) - np.outer(net, net) / _CANCELLED
        for equations, effect in zip(carried, effects, strict=True):
            # How far the unit moves these equations by way of the other blocks, with their own parameters held.
            others, own = net - effect, blocks.directions_of(equations)
            fed = influence.bread[np.ix_(equations, own)] @ others[own]
            if (abs(fed) > abs(score[equations]) / 2)[share[equations] > 1 - _MOST_FOR_OTHERS].any():
                absorbed += _SWAMPS * np.outer(effect, effect)
    reason = (
        f"One {noun} alone carries several of the equations, as a single treated {noun} does, and without it "
        f"they have no data. The scores cannot tell the error of what rests on that {noun}."
    )
    seen = influence.sandwich(meat)
    return tuple(NotEstimable(seen, form / TOLERATED, reason) for form in (cancelled, absorbed) if form.any())


# Whatever else leaves no variance.


def vanishing(influence: Influence, matrix: Array, reason: str) -> tuple[NotEstimable, ...]:
    """Marks the contrasts whose variance is negative, or no more than rounding and an inexact root explain."""
    plain = influence.sandwich(influence.meat)
    rounding = EPS * abs(influence.inverse) @ (abs(influence.bread) @ influence.magnitude())
    if (plain.diagonal() <= (10 * rounding) ** 2).all():  # the fit is exact, so its errors are rightly zero
        return ()
    inexact = 10 * ((influence.inverse @ influence.total) ** 2 + rounding**2)
    floor = NEGLIGIBLE * plain + np.diag(np.minimum(inexact, 1e-4 * abs(plain.diagonal())))
    return (NotEstimable(matrix, floor, reason),)
