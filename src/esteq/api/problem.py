"""From the arguments of an entry point to a verified root."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from esteq._revival import recalled
from esteq._types import Array
from esteq.api import effects as absorbing
from esteq.api.sums import extended, with_sums
from esteq.compiler.plain.psi import Psi
from esteq.data.arrays import as_vector
from esteq.data.base import Data
from esteq.data.effects import Effects, effects_in
from esteq.data.lazy import overridable
from esteq.data.params import Layout, flatten
from esteq.data.rows import Rows, as_freq, as_weights
from esteq.errors import EsteqError, InputError, PsiError, listing
from esteq.solve.pairing import equations_for
from esteq.solve.root import Root
from esteq.solve.search import accept, solve
from esteq.system.build import choose_route, fallback
from esteq.system.nonfinite import check_rows
from esteq.system.own_weights import require_own_weights
from esteq.system.passes import keeping_cores
from esteq.system.system import System

Fixed = Mapping[Any, Any] | Sequence[Any] | str
Keys = Sequence[Any] | str | int
Bounds = Mapping[Any, tuple[Any, Any]] | Sequence[tuple[Any, Any]]


@dataclass(frozen=True, eq=False)
class Problem:
    """A system with its start and names, before it is solved."""

    system: System
    start: Array
    layout: Layout
    names: tuple[str, ...]
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None
    nuisance: Array | None = (
        None  # marks the parameters that may be undetermined; None if there is no such option
    )

    @property
    def has_effects(self) -> bool:
        return self.system.route.name == "profiled"

    def accept(self, at: Array | None = None) -> Root:
        """The root at `at`, or at the start, verified without a search."""
        at = self.start if at is None else at
        if self.has_effects:
            absorbing.require_effects(self, at)
        return accept(self.system, at, self.names, self.nuisance)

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
            failure, last = error, getattr(error, "last", None)
            route = fallback(self.system.route, self.start)
            if route is None and last is not None:
                with suppress(ValueError, ArithmeticError):  # it may be outside the domain of the plain ψ
                    route = fallback(self.system.route, last)
        else:
            route = fallback(self.system.route, root.params)
            if route is None:
                check_rows(self.system.route, self.system.data, root.params)
                return _with_own_weights(root)
        if route is None:
            raise next(iter(self.system.route.psi.raised), failure)
        return replace(self, system=replace(self.system, route=route)).solve(search)


def _with_own_weights(root: Root) -> Root:
    """Refuse rows like Cox's that ψ has weighted outside their risk sets, and mark them as beyond refitting."""
    system = root.system
    if not (system.route.name == "numeric" or system.influence_rows):
        return root
    why = require_own_weights(system, root.params)
    return replace(root, refit=why) if why else root


class Call(NamedTuple):
    """The arguments of `pose` from which a system is made. `start` and `layout` leave out the `effects`."""

    function: Callable[..., Any]
    data: Sequence[Any]
    init: Any
    effects: Mapping[Any, Effects]
    start: Array
    layout: Layout
    weights: Any
    freq: Any
    equations: int | None
    extra: bool
    sums: bool
    influence_rows: bool

    def columns(self) -> Sequence[Any]:
        """The data, and the labels of any effects."""
        return [*self.data, *(column for one in self.effects.values() for column in one.columns)]


@overridable("system_of", Call.columns)
def _system_of(call: Call) -> System:
    function, data, weights, freq = call.function, call.data, call.weights, call.freq
    if call.effects:
        system = absorbing.system_with_effects(function, data, call.init, call.effects, weights, freq)
        return replace(system, influence_rows=call.influence_rows)
    psi = Psi(function, data, call.layout, call.equations, extra=call.extra)
    psi.repeats = None if freq is None else len(as_vector(freq, "freq"))
    route = choose_route(psi, call.start)
    rows = Rows(route.arrangement.n, psi.index, keys=getattr(function, "row_keys", None))
    weighted = Data(rows, as_weights(weights, rows), as_freq(freq, rows))
    system = System(route, weighted, influence_rows=call.influence_rows)
    return with_sums(system, call.start) if call.sums else system


def _without_held_equations(call: Call, fixed: Fixed, names: Sequence[str] | None) -> System | None:
    """The system of a ψ that has equations for the free parameters alone, as in a sensitivity analysis."""
    with suppress(EsteqError):
        held = _hold(fixed, call.start.copy(), call.layout, call.layout.names(names))
        return _system_of(call._replace(equations=int((~held).sum()), sums=False))
    return None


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
    start, layout = flatten(absorbing.without_effects(init, effects) if effects else init)
    # Fixed parameters need no moments, and whether there are enough for the others shows in the Jacobian.
    equations = 1 if extra and fixed is not None else None
    call = Call(
        function, data, init, effects, start, layout, weights, freq, equations, extra, sums, influence_rows
    )
    try:
        system = _system_of(call)
    except PsiError:
        if (
            fixed is None
            or extra
            or effects
            or (found := _without_held_equations(call, fixed, names)) is None
        ):
            raise
        system = found
    labelled = any(part.labels for part in layout.parts)
    columns = system.route.labels() if names is None or labelled else {}
    labels = layout.names(names, columns)
    _require_same_order(layout, columns)
    limits = None if bounds is None else _limits(bounds, start, layout, labels)
    free = None if fixed is None else ~_hold(fixed, start, layout, labels)
    marked = None if nuisance is None else _marked(nuisance, layout, labels)
    if system.route.psi.stacks_sums:
        start, labels, limits, free, marked = extended(system, start, labels, limits, free, marked)
    if free is not None:
        pairing = absorbing.paired_equations if effects else equations_for
        is_paired = (q := system.route.arrangement.q) == free.sum()
        kept = None if extra else np.eye(q) if is_paired else pairing(system, start, free, labels)
        system = system.restricted(kept, np.eye(len(start))[:, free])
        limits = limits and (np.where(free, limits[0], -np.inf), np.where(free, limits[1], np.inf))
    if limits is not None and (outside := (start < limits[0]) | (start > limits[1])).any():
        raise InputError(
            f"The start of {labels[outside.argmax()]!r} is outside its bounds. Change init or bounds."
        )
    require_rows(system)
    return Problem(system, start, layout, labels, limits, max_iter, marked)


def _marked(keys: Keys, layout: Layout, names: tuple[str, ...]) -> Array:
    """Mark the parameters meant by names, keys of `init` or positions."""
    marked = np.zeros(len(names), bool)
    for key in [keys] if isinstance(keys, str | int | np.integer) else keys:
        if isinstance(key, bool | np.bool_):
            raise InputError("nuisance takes names, keys of init or positions, not True and False.")
        marked[layout.locate(key, names)] = True
    return marked


def require_rows(system: System) -> None:
    """Whether there are enough rows for the parameters is for the bread, and then the covariance, to show."""
    if not system.nobs:
        raise InputError("Every row has a weight of zero, so no data are left.")


def _require_same_order(layout: Layout, multiplied: Mapping[int, str]) -> None:
    """Refuse a Series of parameters that is labelled by the columns it multiplies, but in another order."""
    for part in layout.parts:
        if part.labels:
            columns = [multiplied.get(place) for place in range(part.span.start, part.span.stop)]
            if set(columns) == set(part.labels) and tuple(columns) != part.labels:
                raise InputError(
                    f"The parameters are labelled {listing(part.labels)}, but the columns that they multiply come as "
                    f"{listing(columns)}. Put them in the same order."
                )


def _hold(fixed: Fixed, start: Array, layout: Layout, names: tuple[str, ...]) -> Array:
    """Mark the parameters that are held, and write any values given for them into `start`."""
    held = np.zeros(len(start), bool)
    for key in [fixed] if isinstance(fixed, str | int) else fixed:
        places = layout.locate(key, names)
        held[places] = True
        if isinstance(fixed, Mapping):
            values = flatten(fixed[key], f"fixed[{key!r}]")[0]
            if len(values) not in (1, len(places)):
                raise InputError(f"fixed[{key!r}] has {len(values)} values for {len(places)} parameters.")
            start[places] = values
    if held.all():
        raise InputError("Every parameter is fixed, so there is nothing to estimate.")
    return held


def _limits(bounds: Bounds, start: Array, layout: Layout, names: tuple[str, ...]) -> tuple[Array, Array]:
    if not isinstance(bounds, Mapping) and len(bounds) != len(start):
        raise InputError(
            f"bounds needs a (low, high) pair for each of the {len(start)} parameters, or a dict by name."
        )
    lower, upper = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    for key, pair in bounds.items() if isinstance(bounds, Mapping) else enumerate(bounds):
        places = layout.locate(key, names)
        try:
            low, high = pair
            lower[places], upper[places] = -np.inf if low is None else low, np.inf if high is None else high
        except (TypeError, ValueError):
            lower[places] = np.nan
        if not (lower[places] < upper[places]).all():
            raise InputError(
                f"bounds[{key!r}] must be (low, high) with low < high and None for no limit; got {pair!r}."
            )
    return lower, upper
