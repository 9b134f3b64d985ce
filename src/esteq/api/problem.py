"""From the arguments of an entry point to a verified root."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from esteq._revival import recalled
from esteq._types import Array
from esteq.api import effects as absorbing
from esteq.api.call import Call, system_of
from esteq.api.options import Bounds, Fixed, Keys, held_by, limits_of, marked_by
from esteq.api.sums import extended
from esteq.data.effects import effects_in
from esteq.data.labelled import require_same_order
from esteq.data.params import Layout, flatten
from esteq.errors import EsteqError, InputError, PsiError
from esteq.solve.pairing import equations_for
from esteq.solve.root import Root
from esteq.solve.search import accept, solve
from esteq.system.build import fallback, fallback_for_slopes
from esteq.system.nonfinite import check_rows
from esteq.system.own_weights import require_own_weights
from esteq.system.passes import keeping_cores
from esteq.system.route import Equations
from esteq.system.system import System

__all__ = ["Bounds", "Fixed", "Keys", "Problem", "pose", "require_rows"]


@dataclass(frozen=True, eq=False)
class Problem:
    """A system with its start and names, before it is solved."""

    system: System
    start: Array
    layout: Layout
    names: tuple[str, ...]
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None
    nuisance: Array | None = None  # marks those that may be undetermined; None without such an option

    @property
    def has_effects(self) -> bool:
        return self.system.route.name == "profiled"

    def accept(self, at: Array | None = None) -> Root:
        """The root at `at`, or at the start, verified without a search."""
        at = self.start if at is None else at
        if self.has_effects:
            absorbing.require_effects(self, at)
        return replace(accept(self.system, at, self.names, self.nuisance), bounds=self.bounds)

    def search(self, **options: Any) -> Root:
        if (stored := recalled(self.names)) is not None:
            return self.accept(np.where(np.isnan(stored), self.start, stored))
        start = absorbing.near_root(self) if self.has_effects else self.start
        return solve(
            self.system, start, self.names, bounds=self.bounds, max_iter=self.max_iter,
            nuisance=self.nuisance, **options,
        )  # fmt: skip

    def solve(self, search: Callable[[Problem], Root] = search) -> Root:
        """The root that `search` finds, once the route has been checked against the plain ψ there."""
        if self.has_effects:
            return absorbing.solve_with_effects(self, search)
        with keeping_cores(self.system.route, self.system.data):
            return self._checked(search)

    def _checked(self, search: Callable[[Problem], Root]) -> Root:
        try:
            root = search(self)
        except EsteqError as error:
            failure, route = error, self._route_after(error)
        else:
            if (route := fallback(self.system.route, root.params)) is None:
                check_rows(self.system.route, self.system.data, root.params)
                return _with_own_weights(root)
        if route is None:
            raise next(iter(self.system.route.psi.raised), failure)  # an error of ψ's own says more
        return replace(self, system=replace(self.system, route=route)).solve(search)

    def _route_after(self, error: EsteqError) -> Equations | None:
        """Another route, if the search may have failed through a fault of this one."""
        route = fallback(self.system.route, self.start)
        with suppress(ValueError, ArithmeticError):  # these points may be outside the domain of the plain ψ
            if route is None and (last := getattr(error, "last", None)) is not None:
                route = fallback(self.system.route, last)
            route = route or fallback_for_slopes(self.system.route, self.system.data, self.start)
        return route


def _with_own_weights(root: Root) -> Root:
    """Refuse rows like Cox's that ψ has weighted outside their risk sets, and mark them as beyond refitting."""
    system = root.system
    if not (system.route.name == "numeric" or system.influence_rows):
        return root
    why = require_own_weights(system, root.params)
    return replace(root, refit=why) if why else root


def _system(call: Call, fixed: Fixed | None, names: Sequence[str] | None) -> System:
    """With `fixed`, ψ may have equations for the free parameters alone, as in a sensitivity analysis."""
    try:
        return system_of(call)
    except PsiError:
        if fixed is not None and not (call.extra or call.effects):
            with suppress(EsteqError):
                held = held_by(fixed, call.start.copy(), call.layout, call.layout.names(names))
                return system_of(call._replace(equations=int((~held).sum()), sums=False))
        raise


def _equations_of(free: Array, system: System, start: Array, names: tuple[str, ...]) -> Array:
    """Those that are left when the other parameters are held, as rows of the identity."""
    if system.route.arrangement.q == free.sum():
        return np.eye(free.sum())
    pairing = absorbing.paired_equations if system.route.name == "profiled" else equations_for
    return pairing(system, start, free, names)


def pose(
    function: Callable[..., Any],
    data: Sequence[Any],
    init: Any,
    *,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    fixed: Fixed | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
    nuisance: Keys | None = None,
    influence_rows: bool = False,
    extra: bool = False,
    sums: bool = False,
) -> Problem:
    """Check the arguments and choose a route. With `extra`, ψ may have more equations than parameters.

    With `sums`, any sums over rows inside ψ are stacked, and their parameters follow those of `layout`.
    An entry point that has the keyword `nuisance` passes `()` for none, so that messages may offer it.
    """
    if max_iter is not None and not (isinstance(max_iter, int | np.integer) and max_iter > 0):
        raise InputError(f"max_iter must be a whole number above zero, not {max_iter!r}.")
    effects = effects_in(init)
    if effects and extra:
        raise InputError(
            "Effects need one equation for each parameter, so they work in fit, mle and minimize."
        )
    start, layout = absorbing.other_parameters(init, effects) if effects else flatten(init)
    # Fixed parameters need no moments, and whether there are enough for the others shows in the Jacobian.
    equations = 1 if extra and fixed is not None else None
    call = Call(
        function, data, init, effects, start, layout, weights, freq, equations, extra, sums, influence_rows
    )
    system = _system(call, fixed, names)
    labelled = any(part.labels for part in layout.parts)
    columns = system.route.labels() if names is None or labelled else {}
    labels = layout.names(names, columns)
    for part in layout.parts:
        if part.labels:
            require_same_order(part.labels, [*map(columns.get, range(part.span.start, part.span.stop))])
    limits = None if bounds is None else limits_of(bounds, start, layout, labels)
    free = None if fixed is None else ~held_by(fixed, start, layout, labels)
    marked = None if nuisance is None else marked_by(nuisance, layout, labels)
    if system.route.psi.stacks_sums:
        start, labels, limits, free, marked = extended(system, start, labels, limits, free, marked)
    if free is not None:
        kept = None if extra else _equations_of(free, system, start, labels)
        system = system.restricted(kept, np.eye(len(start))[:, free])
        limits = limits and (np.where(free, limits[0], -np.inf), np.where(free, limits[1], np.inf))
    if limits is not None and (outside := (start < limits[0]) | (start > limits[1])).any():
        raise InputError(
            f"The start of {labels[outside.argmax()]!r} is outside its bounds. Change init or bounds."
        )
    require_rows(system)
    return Problem(system, start, layout, labels, limits, max_iter, marked)


def require_rows(system: System) -> None:
    """Whether there are enough rows for the parameters is for the bread, and then the covariance, to show."""
    if not system.nobs:
        raise InputError("Every row has a weight of zero, so no data are left.")
