"""The root of one reweighted copy of a system: the one that continues the root of the data themselves.

Equations such as a Cauchy score have many roots. Where a resample leaves the bread nearly singular, Newton's first
step is long, and may end at any of them, a minimum of the likelihood included. Such a root shows itself in one of
two ways: the determinant of its bread has changed sign, or it lies far from where the influence values put it. It
is then sought again by following dβ/dt = A⁻¹Σψ, with the first root's A, which for a score climbs the likelihood.
So is a root that Newton's steps miss, or pass on their way to infinity, as they do for a negative binomial's θ.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, EsteqError, IdentificationError
from esteq.solve.fallbacks import PseudoTransient
from esteq.solve.linearization import moved
from esteq.solve.loop import Search
from esteq.solve.root import Root
from esteq.solve.search import solve
from esteq.system.system import System

_FAR = 4.0  # standard errors; curvature alone seldom takes a resample so far from its linear prediction


def has_strayed(move: Array, predicted: Array, errors: Array) -> Array:
    """Whether a refit missed its linear prediction by many standard errors, and by more than that prediction."""
    return (abs(move - predicted) > np.maximum(_FAR * errors, abs(predicted))).any(axis=-1)


def has_turned(root: Root, bread: Array) -> Array:
    """Whether a bread, or each in a stack, is of another kind than the root's, as at a minimum or a saddle."""
    return np.linalg.slogdet(root.inverse @ bread)[0] < 0


def reweighted_root(root: Root, multipliers: Array) -> Root:
    """The root, solved for again from `root` and inside its bounds, when each row counts so many times."""
    # Other weights may settle what was not unique. What was infinite stays so, since no row speaks against it.
    keeps_limit = any(subspace.infinite for subspace in root.undetermined)
    system = (root.system if keeps_limit else root.unrestricted or root.system).reweighted(multipliers)
    is_curved = not (system.route.linear or root.smoothed or (root.undetermined and not keeps_limit))
    again = _finite_if_possible(root, system) if is_curved else _solve_from(root.params, system, root)
    if is_curved and not (again.smoothed or root.undetermined or again.undetermined):
        with np.errstate(all="ignore"):
            again = _on_same_branch(root, system, again)
    return replace(again, undetermined=root.undetermined + again.undetermined)


def _solve_from(start: Array, system: System, root: Root) -> Root:
    return solve(system, start, root.names, bounds=root.bounds, nuisance=np.ones(len(root.names), bool))


def _finite_if_possible(root: Root, system: System) -> Root:
    try:
        again = _solve_from(root.params, system, root)
    except (ConvergenceError, IdentificationError):
        if continued := _continued(root, system):
            return continued
        raise
    is_infinite = any(subspace.infinite for subspace in again.undetermined)
    return (is_infinite and _continued(root, system)) or again


def _is_other_kind(root: Root, system: System, other: Root) -> bool:
    return bool(has_turned(root, other.bread if other.system is system else -system.jacobian(other.params)))


@np.errstate(all="ignore")
def _continued(root: Root, system: System) -> Root | None:
    """A finite root of the first one's kind, if the flow leads to one."""
    flow = PseudoTransient(system.restricted(root.inverse, None), np.ones(root.k))
    with suppress(EsteqError):
        other = _solve_from(flow.run(root.params, Search(bounds=root.bounds)), system, root)
        if not (other.undetermined or _is_other_kind(root, system, other)):
            return other
    return None


def _on_same_branch(root: Root, system: System, again: Root) -> Root:
    """`again`, unless it is in doubt and continuation finds a root of the first one's kind."""
    move, errors, turned = (
        again.params - root.params,
        root.standard_errors(),
        _is_other_kind(root, system, again),
    )
    is_far = (abs(move) > _FAR * errors).any()  # only then is the prediction worth a pass
    if not turned and not (
        is_far and has_strayed(move, moved(system, root.inverse @ system.total(root.params)), errors)
    ):
        return again
    if other := _continued(root, system):
        return other
    if turned and root.is_optimum:
        raise ConvergenceError("No optimum was found, but only a saddle or an optimum of the opposite kind.")
    return again  # the bread of a weak instrument may well change sign
