"""Which equations go when some parameters are held fixed.

The order in which ψ lists its equations has no meaning, so it must not decide. The pairing is taken from what
the user has stated, or from what the equations imply, and is otherwise refused.
"""

from __future__ import annotations

import numpy as np

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.errors import InputError, listing
from esteq.linalg.blocks import BlockTriangular
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import ASYMMETRY
from esteq.solve.fallbacks import GENERIC, sparsity
from esteq.solve.jumps import generic_direction
from esteq.system.system import Block, System

_FAR = 1e6  # a move that takes nearly every row across its jump, in units of its equation's size


def equations_for(system: System, beta: Array, free: Array, names: tuple[str, ...]) -> Array:
    """The equations that belong to the `free` parameters, as rows of the identity.

    Any restriction of `system` is ignored. Raises `InputError` if the pairing matters and nothing tells it.
    """
    system, identity = System(system.route, system.data), np.eye(len(free))
    if (
        free.all()
        or is_reviving()
        or isinstance(system.route.psi.function, Gradient)
        or _is_stated(system, free)
    ):
        return identity[free]
    with np.errstate(all="ignore"):
        jacobian = np.nan_to_num(system.jacobian(system.nudged(beta, GENERIC)), posinf=0, neginf=0)
        has_slopes = jacobian.any(axis=0).all() and not system.route.may_jump
        pattern = jacobian != 0 if has_slopes else sparsity(system, beta)
        kept: list[tuple[int, int]] = []
        # In block-triangular form, the equations of a block belong to its parameters.
        for equations, parameters in BlockTriangular.of(pattern):
            equations, wanted = np.sort(equations), free[parameters]
            if wanted.any() and not wanted.all():
                order = _by_symmetry(jacobian[np.ix_(equations, parameters)], wanted)
                if order is None and not _is_monotone(system, beta, equations, parameters):
                    raise _unpaired([names[place] for place in parameters[~wanted]])
                equations = equations if order is None else equations[order]
            kept += zip(parameters[wanted], equations[wanted], strict=True)
    return identity[[equation for _, equation in sorted(kept)]]


def _is_stated(system: System, free: Array) -> bool:
    """Whether each key of `init` with a held parameter is held whole, and has equations under the same key."""
    arrangement = system.route.arrangement
    spans: dict[str, tuple[int, int]] = {}
    start = 0
    for key, width in zip(arrangement.keys, arrangement.widths, strict=True):
        spans[key], start = (spans.get(key, (start,))[0], start + width), start + width
    return all(
        part.key and spans.get(part.key) == (part.span.start, part.span.stop) and not free[part.span].any()
        for part in system.route.psi.layout.parts
        if not free[part.span].all()
    )


def _by_symmetry(jacobian: Array, free: Array) -> Array | None:
    """The equation of each parameter, if the equations of the free ones, or of the held, act as their scores.

    A definite Hessian has the largest product of entries on its diagonal, which finds the order. An equation is
    then a score if it is mirrored in another, as those of an IV's exogenous regressors are too.
    """
    order = BlockTriangular.of(jacobian).equations
    size = abs(jacobian[order])
    mirrored = (abs(size - size.T) < ASYMMETRY * size) & ~np.eye(len(size), dtype=bool)
    is_score = np.any(mirrored, axis=1)
    return order if is_score[free].all() or is_score[~free].all() else None


def _is_monotone(system: System, beta: Array, equations: Array, parameters: Array) -> bool:
    """Whether, in the order given, each row opposes every move, as the gradient of a convex loss does.

    This serves where there is no Jacobian to look at, as in quantile regression.
    """
    sizes = np.sqrt(system.sums(beta, meat=True).meat.diagonal()[equations] / system.nobs)
    for turn in range(4):
        move = np.zeros(len(beta))
        move[parameters] = _FAR * generic_direction(len(parameters), turn) / or_one(sizes)

        def work(local: System, move: Array = move) -> list[Array]:
            def along(block: Block) -> list[Array]:
                return [block.scores[:, equations] @ move[parameters]]

            ahead, behind = (np.concatenate(local.reduce(beta + side * move, along)) for side in (1, -1))
            return [np.array([(ahead - behind).min(), (ahead - behind).max()])]

        ends = np.concatenate(system.map_reduce(work))
        if not (ends.any() and ((ends <= 0).all() or (ends >= 0).all())):
            return False
    return True


def _unpaired(held: list[str]) -> InputError:
    return InputError(
        f"Holding {listing(held)} fixed leaves more equations than free parameters, the answer depends on which "
        "are left out, and psi does not show which are meant. Say so with a dict: give what is held a key of its "
        "own in init, and return its equations from psi under the same key. Or keep them all, with esteq.gmm."
    )
