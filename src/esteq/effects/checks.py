"""What is refused in a ψ with effects, and the true cause of a failure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.effects.equations import Chunk, Evaluation
from esteq.effects.profile import Profile
from esteq.effects.state import State
from esteq.errors import IdentificationError, PsiError, listing
from esteq.linalg.lost_slopes import factors_with_lost_slopes
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.jumps import find_jump, generic_direction
from esteq.system.system import System

_PROBE = 1e-4  # of an effect's unit
_UNEXPLAINED = 0.01  # the share of a probe's response that rows at a kink may leave
_SAMPLE = 2000  # rows


def on_each_part(state: State, f: Callable[[System, Array], Any], *, lazily: bool = False) -> Any:
    """The sum over parts of `f(system, theta)`, with ψ itself as the system and the state's effects as offsets."""
    equations, alphas, theta = state.equations, state.alphas, state.equations.theta(state.beta)

    def task(part: Data) -> Any:
        return f(System(equations.route_at(alphas, part, lazily=lazily), part), theta)

    return state.support.data.map_reduce(task)


def refuse_jumps(state: State, effects: Array, beta: Array | float = 0.0) -> None:
    """Refuse a ψ that jumps as the effects, and perhaps β, move so far."""
    equations = state.equations
    if not equations.route.may_jump:
        return
    reach = equations.theta(beta * generic_direction(len(state.beta)))
    reach[equations.shifts] = effects * (1 + generic_direction(len(effects)) / 2)
    if on_each_part(
        state, lambda system, theta: int(find_jump(system, theta, reach, fine=False) is not None)
    ):
        raise PsiError(
            "psi jumps in the parameters, as it does for a quantile, and effects need a continuous psi: a level has "
            "too few rows to show the density at a jump. Smooth it, as in expit((fitted - y) / width), or use dummies."
        )


def _responses(chunk: Chunk, moves: list[Array]) -> Array:
    """How each row of ψ responds, by its own slopes, to moves of its own effects."""
    responses = []
    for term in chunk.terms:
        left = np.column_stack([term.left, *(np.broadcast_to(x, len(term.left)) for x in term.lefts)])
        shifts = [x * move[codes] for x, move, codes in zip(term.rights, moves, chunk.codes, strict=True)]
        responses.append(left * np.sum(shifts, axis=0)[:, None])
    return np.sum(responses, axis=0)


def _all_values(chunk: Chunk) -> Array:
    return np.column_stack([chunk.values[0], *chunk.values[1]])


def require_own_effects(state: State) -> None:
    """Refuse a ψ in which a row depends on the effect of another level, where the record does not rule that out."""
    if state.equations.route.name == "factored":
        return
    rng = np.random.default_rng(0)
    moves = [
        _PROBE * unit * rng.normal(size=len(alpha))
        for unit, alpha in zip(state.units, state.alphas, strict=True)
    ]

    def rows_at(side: int) -> Array:
        there = state.moved(
            state.beta, [x + side * move for x, move in zip(state.alphas, moves, strict=True)]
        )
        return np.concatenate(there.reduce(lambda chunk: [_all_values(chunk)]))

    seen, expected = (
        (rows_at(1) - rows_at(-1)) / 2,
        np.concatenate(state.reduce(lambda x: [_responses(x, moves)])),
    )
    allowed = _UNEXPLAINED * (abs(expected) + _PROBE * _UNEXPLAINED * abs(rows_at(0))).sum(axis=0)
    if (abs(seen - expected).sum(axis=0) > allowed).any():
        raise PsiError(
            "A row of psi depends on the effects of other rows, as through a lag or a mean of the residuals. With "
            "Effects, each row may use only its own. Give that statistic an equation of its own, or use dummies."
        )


def require_slopes(state: State) -> None:
    for key, diagonal in zip(state.equations.effects, state.bread.table.diagonals, strict=True):
        if not diagonal.any():
            raise IdentificationError(
                f"The equation of the effects {key!r} does not depend on them. psi gets each row's effect under that "
                "key of the parameters, and must return one number for each row under the same key."
            )
    if lost := factors_with_lost_slopes(state.bread.table):
        keys = list(state.equations.effects)
        raise IdentificationError(
            f"The effects {listing(keys[place] for place in lost)} multiply columns that are all but collinear within "
            "each level, as a calendar year and its square are, so they cannot be solved for accurately. Centre "
            "those columns first, as in year - 2000."
        )


def require_determined(state: State) -> None:
    """Refuse equations for β that use effects which their own equations leave open, as a second stage can."""
    bread = state.bread
    if bread.symmetric:
        return
    null = bread.table.null_vector
    moved: Any = sum(x @ across for x, across in zip(null, bread.across, strict=True))
    terms: Any = sum(abs(x) @ abs(across) for x, across in zip(null, bread.across, strict=True))
    if (abs(moved) <= max(NEGLIGIBLE_PART, 100 * bread.table.error) * terms + 1e-300).all():
        return

    def largest(chunk: Chunk) -> list[tuple[float, list[int]]]:
        sizes = (abs(_responses(chunk, null)[:, : len(moved)]) / (terms + 1e-300)).max(axis=1)
        return [(sizes.max(), [int(codes[sizes.argmax()]) for codes in chunk.codes])]

    pairs = zip(state.equations.effects.items(), max(state.reduce(largest))[1], strict=True)
    where = ", ".join(
        f"{key} = {effects.levels[code : code + 1].tolist()[0]!r}" for (key, effects), code in pairs
    )
    raise IdentificationError(
        f"The other equations use effects that the effects' own equations do not determine, as in the row with "
        f"{where}. That happens to a unit or a period with no untreated rows in two-stage difference-in-differences. "
        "Leave out such rows."
    )


def absorbed_error(
    profile: Profile, names: tuple[str, ...], free: Array, offer: bool
) -> IdentificationError | None:
    """The error that names those of the `free` parameters which the effects absorb, if there are any."""
    if profile.absorbed is None:
        return None
    bread, directions = profile.state.bread, profile.absorbed[1]
    seen = abs(bread.corner @ directions) > NEGLIGIBLE_PART * abs(bread.corner) @ abs(directions)
    moved = directions[:, seen.any(axis=0)].any(axis=1) & free  # the rest are collinear without any effects
    if not moved.any():
        return None
    which = [name for name, marked in zip(names, moved, strict=True) if marked]
    what = listing(which) if len(which) <= directions.shape[1] else f"a combination of {listing(which)}"
    remedy = f", or pass nuisance={which!r}" if offer and len(which) < min(9, free.sum()) else ""
    return IdentificationError(
        f"The effects of {listing(profile.state.equations.effects)} absorb {what}: nothing is left of it once they "
        f"are taken out, as for an intercept or a regressor that is constant within each level. Drop it{remedy}."
    )


def has_incidental_bias(state: State) -> bool:
    """Whether noise in the effects biases β (Neyman and Scott, 1948).

    It does not where ψ is linear in the effects, nor where they multiply all of its slopes alike, as in a
    Poisson model.
    """
    equations = state.equations
    if equations.route.linear:
        return False

    beta, effects, units = state.beta, state.alphas, state.units

    def in_part(part: Data) -> int:
        span = part.spans(_SAMPLE)[0]

        def slopes(alphas: list[Array], f: int) -> Array:
            moves = [np.full(len(alpha), float(g == f)) for g, alpha in enumerate(alphas)]
            return _responses(Evaluation(equations, part, beta, alphas).chunk(span), moves)

        for f, unit in enumerate(units):
            shifted = [alpha + unit / 10 * (g == f) for g, alpha in enumerate(effects)]
            before, after = slopes(effects, f), slopes(shifted, f)
            ratio = (before * after).sum(axis=0) / ((before**2).sum(axis=0) + 1e-300)
            if not (
                abs(after - ratio * before).sum(axis=0) <= NEGLIGIBLE_PART * abs(after).sum(axis=0)
            ).all():
                return 1
        return 0

    with np.errstate(all="ignore"):
        return bool(state.support.data.map_reduce(in_part))
