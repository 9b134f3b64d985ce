"""What is refused in a ψ with effects, and the true cause of a failure."""

from __future__ import annotations

from itertools import compress, product
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.effects.chunks import Chunk
from esteq.effects.solution import Solution
from esteq.effects.state import State
from esteq.errors import IdentificationError, PsiError, listing
from esteq.linalg.bread import is_symmetric
from esteq.linalg.tolerances import NEGLIGIBLE_PART, TINY
from esteq.solve.jumps import find_jump, generic_direction

_PROBE = 1e-4  # of an effect's unit
_UNEXPLAINED = 0.01  # the share of a probe's response that rows at a kink may leave


def refuse_jumps(state: State, effects: Array | float, beta: Array | float = 0.0) -> None:
    """Refuse a ψ that jumps as the effects, and at a root β too, move so far."""
    equations = state.equations
    if not equations.route.may_jump:
        return
    reach = equations.theta(
        beta * generic_direction(len(state.beta)), effects * (1 + generic_direction(len(state.alphas)) / 2)
    )
    fine = bool(np.any(beta))  # far from a root, the reach is too long to compare a secant with a slope
    if state.over_systems(lambda system, theta: int(find_jump(system, theta, reach, fine=fine) is not None)):
        raise PsiError(
            "psi jumps in the parameters, as it does for a quantile, and effects need a continuous psi: a level has "
            "too few rows to show the density at a jump. Smooth it, as in expit((fitted - y) / width), or use dummies."
        )


def require_same_order(state: State) -> None:
    """Without keys, a factor's equation is the one in its place in `init`. Refuse blocks that say otherwise."""
    equations = state.equations
    blocks, psi = equations.route.arrangement, equations.route.psi
    if set(blocks.keys) >= {*map(str, equations.effects)} or type(psi.function) is Gradient:
        return
    ends = zip(np.cumsum(blocks.widths).tolist(), blocks.widths, strict=True)
    alone = [end - 1 for end, width in ends if width == 1]
    sizes = [part.span.stop - part.start for part in psi.layout.parts]
    widths_differ = sorted(blocks.widths) == sorted(sizes) and not set(equations.deltas) <= set(alone)
    if widths_differ or _is_gradient_if_exchanged(state, alone):
        raise PsiError(
            f"psi returns its blocks in another order than init has, so the equations of the Effects "
            f"({listing(equations.effects)}) cannot be told. Return a dict with the keys of init."
        )


def _is_gradient_if_exchanged(state: State, others: list[int]) -> bool:
    """Whether the Jacobian becomes symmetric only once a factor's equation changes places with one of `others`."""
    jacobian = state.over_systems(lambda system, theta: system.jacobian(theta))
    if is_symmetric(jacobian):
        return False
    for pair in product(state.equations.level_equations, others):
        exchanged = jacobian.copy()
        exchanged[list(pair)] = jacobian[list(pair[::-1])]
        if is_symmetric(exchanged) and exchanged.diagonal().all():
            return True
    return False


def require_sound(state: State) -> None:
    """Refuse effects that their own equations cannot give."""
    _require_own_effects(state)
    _require_slopes(state)
    _require_determined(state)


def _require_own_effects(state: State) -> None:
    """Refuse a ψ in which a row depends on the effect of another level, where the record does not rule that out."""
    if state.equations.route.name == "factored":
        return
    rng = np.random.default_rng(0)
    moves = [
        _PROBE * unit * rng.normal(size=len(x)) for unit, x in zip(state.units, state.alphas, strict=True)
    ]
    below, here, above = (
        np.concatenate(state.stepped(moves, side).reduce(lambda chunk: [chunk.whole_scores]))
        for side in (-1, 0, 1)
    )
    expected = np.concatenate(state.reduce(lambda chunk: [chunk.response(moves)]))
    allowed = _UNEXPLAINED * (abs(expected) + _PROBE * _UNEXPLAINED * abs(here)).sum(axis=0)
    if (abs((above - below) / 2 - expected).sum(axis=0) > allowed).any():
        raise PsiError(
            "A row of psi depends on the effects of other rows, as through a lag or a mean of the residuals. With "
            "Effects, each row may use only its own. Give that statistic an equation of its own, or use dummies."
        )


def _require_slopes(state: State) -> None:
    for f, key in enumerate(state.equations.effects):
        if not (state.bread.table.diagonals[f].any() or f in state.basis.redundant):
            raise IdentificationError(
                f"The equation of the effects {key!r} does not depend on them. psi gets each row's effect under that "
                "key of the parameters, and must return one number for each row under the same key."
            )


def _require_determined(state: State) -> None:
    """Refuse equations for β that use effects which their own equations leave open, as a second stage can."""
    bread = state.bread
    if bread.symmetric:
        return
    null = bread.table.null_vector
    moved: Any = sum(x @ across for x, across in zip(null, bread.across, strict=True))
    size: Any = sum(abs(x) @ abs(across) for x, across in zip(null, bread.across, strict=True)) + TINY
    if (abs(moved) <= max(NEGLIGIBLE_PART, 100 * bread.table.error) * size).all():
        return

    def largest(chunk: Chunk) -> list[tuple[float, list[int]]]:
        shares = (abs(chunk.response(null)[:, : len(moved)]) / size).max(axis=1)
        return [(shares.max(), [int(codes[shares.argmax()]) for codes in chunk.codes])]

    pairs = zip(state.equations.effects.items(), max(state.reduce(largest))[1], strict=True)
    where = ", ".join(f"{key} = {effects.levels[[code]].tolist()[0]!r}" for (key, effects), code in pairs)
    raise IdentificationError(
        f"The other equations use effects that the effects' own equations do not determine, as in the row with "
        f"{where}. That happens to a unit or a period with no untreated rows in two-stage difference-in-differences. "
        "Leave out such rows."
    )


def absorbed_error(
    solution: Solution, names: tuple[str, ...], free: Array, offer: bool
) -> IdentificationError | None:
    """The error that names those of the `free` parameters which the effects absorb, if there are any."""
    if solution.absorption is None:
        return None
    corner, directions = solution.state.bread.corner, solution.absorption.directions
    seen = abs(corner @ directions) > NEGLIGIBLE_PART * abs(corner) @ abs(directions)
    moved = directions[:, seen.any(axis=0)] != 0  # the rest are collinear without any effects
    moved = moved[:, moved[free].any(axis=0)].any(axis=1)
    if not moved.any():
        return None
    which, others = (list(compress(names, moved & marked)) for marked in (free, ~free))
    is_alone = len(which) <= directions.shape[1] and not others
    what = listing(which) if is_alone else f"a combination of {listing(which + others)}"
    remedy = f", or pass nuisance={which!r}" if offer and len(which) < min(9, free.sum()) else ""
    remedy = f"Drop {'one of them' if not is_alone else 'them' if len(which) > 1 else 'it'}{remedy}"
    return IdentificationError(
        f"The effects of {listing(solution.state.equations.effects)} absorb {what}: nothing is left of it once they "
        f"are taken out, as for an intercept or a regressor that is constant within each level. {remedy}."
    )
