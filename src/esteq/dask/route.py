"""ψ recorded with the shapes of all the data, and replayed on the rows of one partition."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._packing import AtHome
from esteq._types import Array
from esteq.compiler.graph.nodes import Unrecordable
from esteq.compiler.plain.agreement import agree
from esteq.compiler.plain.lines import line_of
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plans.plan import PlanPoint
from esteq.compiler.trace.recording import unless_unrecordable
from esteq.data.arrays import Table
from esteq.data.lazy import by_partition_refusal
from esteq.data.rows import Rows
from esteq.data.window import FrameWindow, Window, needs_all_rows
from esteq.errors import EsteqError, PsiError
from esteq.limits import require_parameters
from esteq.system.build import choose_route, companion, fallback, reason_of, route_like
from esteq.system.compared_text import require_no_compared_text
from esteq.system.recorded import Recorded
from esteq.system.route import Factors, Partial, Point, Selection, Want
from esteq.system.stacking import stacked_route, weights_refusal

if TYPE_CHECKING:
    from esteq.dask.data import DaskData

# An argument of ψ is known by its position, and an item of a dict by its key too.
Arguments = Mapping[tuple[Any, ...], Any]

CHECKED_ROWS = 2000  # of the sample, on which ψ is tried before any pass

_ROW_WISE = (
    "Each row of psi must come from its own data, by NumPy operations that esteq can record. Compute a "
    "statistic of the data beforehand with Dask, or estimate it with an equation of its own."
)


def refusal(why: str, instead: str = _ROW_WISE) -> PsiError:
    return PsiError(by_partition_refusal("psi", why, instead))


def filled(data: tuple[Any, ...], arguments: Arguments) -> list[Any]:
    """`data` with other values for some arguments."""
    values = list(data)
    for (place, *key), value in arguments.items():
        values[place] = {**values[place], key[0]: value} if key else value
    return values


def bound(psi: Psi, arguments: Arguments, n: int) -> Psi:
    """ψ on other rows, of which there are `n`."""
    twin = psi.with_data(filled(psi.data, arguments))
    twin.n_data, twin.index = n, None
    return twin


def _windowed(psi: Psi, arguments: Arguments, n: int, start: int = 0) -> Psi:
    """ψ on `n` rows, of which `arguments` hold those from `start` on."""
    windows = {
        key: (FrameWindow if isinstance(value, Table) else Window)(value, n, start)
        for key, value in arguments.items()
    }
    return bound(psi, windows, n)


def _record(whole: Psi, few: Psi, beta: Array) -> Recorded:
    """The record of ψ on windows. If there is none, ψ on a `few` rows in memory shows why."""
    try:
        route = Recorded(whole, beta)
    except PsiError:
        raise
    except Exception as error:
        failure = error
    else:
        if route.reason is not None:
            raise refusal(route.reason)
        if route.arrangement.n != whole.n_data:
            raise refusal("it does not return one row for each row of the data")
        return route
    if isinstance(failure, Unrecordable):
        few.blocks(beta)  # an error of the user's own comes first
        raise refusal(f"{failure}, at {line_of(failure)}")
    if (reason := choose_route(few, beta).reason) is not None:
        raise refusal(reason)
    raise failure if isinstance(failure, EsteqError) else refusal(reason_of(failure))


def require_faithful(few: Psi, beta: Array) -> Recorded:
    """The record of ψ on these rows, which is refused if it differs from the plain function."""
    try:
        other = fallback(route := Recorded(few, beta), beta)
    except (ValueError, IndexError) as error:
        raise refusal(
            f"on some of the rows alone it raises {error!r}, at {line_of(error)}",
            "Pass every array that has a value for each row as an argument, not in a closure.",
        ) from None
    if other is not None:
        raise refusal(str(other.reason))
    return route


class _Shifted:
    """A point whose rows are counted from `start`."""

    def __init__(self, point: Point, start: int) -> None:
        self._point, self._start = point, start

    def _among_all(self, rows: Selection) -> Selection:
        start = self._start
        return slice(rows.start + start, rows.stop + start) if isinstance(rows, slice) else rows + start

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        return self._point.sums(self._among_all(rows), weights, want)

    def scores(self, rows: Selection) -> Any:
        return self._point.scores(self._among_all(rows))

    def factors(self, rows: Selection) -> Factors:
        return self._point.factors(self._among_all(rows))


class _Replayed:
    """Equations with the traits of a record that was made on windows, and so has the shapes of all the data."""

    name, reason, may_mix = "factored", None, False

    def __init__(self, whole: Recorded) -> None:
        self._whole = whole

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def subsample(self, rows: Array) -> tuple[Any, Array]:
        return self, rows


class _Elsewhere:
    """A point none of whose rows is here."""

    sums = scores = factors = needs_all_rows


class Windowed(_Replayed):
    """The equations on all `n` rows, none of which is here. `few` is ψ on some, and `head` its arguments on two."""

    hidden_nan = needs_all_rows

    def __init__(self, few: Psi, head: Arguments, n: int, beta: Array) -> None:
        super().__init__(_record(_windowed(few, head, n), few, beta))
        self._on_few = AtHome(require_faithful(few, beta))
        self.checksums = AtHome()  # of the last pass that checked the rows

    @property
    def on_few(self) -> Recorded:
        """The same equations on the few rows, in memory."""
        return self._on_few.value

    def at(self, beta: Array) -> Point:
        return _Elsewhere()

    def crosses_pole(self, beta0: Array, beta1: Array, data: Any = None, equations: Any = None) -> bool:
        """It takes a pass if a denominator differs between rows. Any rows show the poles of the others."""
        if not self._whole.may_have_poles:
            return False
        if data is None or not self._whole.may_have_poles_by_row:
            return self.on_few.has_pole_in(None, beta0, beta1, equations)
        return bool(data.map_reduce(lambda part: part.bind(self).crosses_pole(beta0, beta1, part, equations)))

    def lengthened(self, data: DaskData, beta: Array, added: int) -> Windowed | None:
        """The same equations, told of so many more rows; None if the sample shows that ψ does not count them."""
        longer = Windowed(self.on_few.psi, data.few(2)[0], data.n + added, self._whole.start)
        sample = data.drawn.value
        some = slice(0, min(sample.n, CHECKED_ROWS))
        with np.errstate(all="ignore"):
            return (
                None if agree(*(sample.bind(one).at(beta).scores(some) for one in (self, longer))) else longer
            )

    def on(self, arguments: Arguments, rows: Rows, start: int) -> Excerpt:
        """The equations on the `rows` that begin at `start`."""
        psi = self._whole.psi
        whole = Recorded(_windowed(psi, arguments, self._whole.arrangement.n, start), self._whole.start)
        own = bound(psi, arguments, rows.n)
        own.index = rows.index
        return Excerpt(whole, own, start)


class Excerpt(_Replayed):
    """The factored route on the rows that `psi` has, which are those of `whole` from `start` on."""

    def __init__(self, whole: Recorded, psi: Psi, start: int) -> None:
        assert psi.n_data is not None
        super().__init__(whole)
        self.psi, self._start = psi, start
        self.arrangement = replace(whole.arrangement, n=psi.n_data)

    def on(self, arguments: Arguments, rows: Rows, start: int) -> Excerpt:
        """A part is the only part of itself."""
        assert (start, rows.n) == (self._start, self.arrangement.n)
        return self

    def at(self, beta: Array) -> Point:
        try:
            plan = self._whole.plan_at(beta)
        except Unrecordable as error:  # another branch of ψ
            raise refusal(f"{error}, at {line_of(error)}") from None
        if plan.mixes:
            raise refusal(f"rows are combined with other rows at {plan.analysis.culprit().where()}")
        return _Shifted(PlanPoint(plan, beta), self._start)

    def crosses_pole(self, beta0: Array, beta1: Array, data: Any = None, equations: Any = None) -> bool:
        return self._whole.has_pole_in(data.counted + self._start, beta0, beta1, equations)

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        rows = np.arange(self.arrangement.n) if rows is None else rows
        require_no_compared_text(self.psi, lambda: self.psi.rows_at(beta, self.arrangement.q), rows)
        found = self._whole.hidden_nan(beta, rows + self._start)
        return None if found is None else found - self._start


def _few(data: DaskData, psi: Psi) -> Psi:
    return bound(psi, *data.few(max(CHECKED_ROWS, 4 * psi.equations)))


def windowed(data: DaskData, psi: Psi, beta: Array) -> Windowed:
    """The record of a ψ whose arguments with rows are replaced by these data's."""
    require_parameters(len(beta))
    return Windowed(_few(data, psi), data.few(2)[0], data.n, beta)


def windowed_with_sums(data: DaskData, psi: Psi, beta: Array) -> Windowed:
    """The same with the equations of any sums over rows in ψ. The sample shows which there are."""
    try:
        return windowed(data, psi, beta)
    except PsiError:
        in_memory = unless_unrecordable(choose_route, _few(data, psi), beta)
        if in_memory is None or (stacked := stacked_route(in_memory, beta)) is None:
            raise
    if data.counts is not None:
        raise weights_refusal(stacked)
    return windowed(data, stacked.psi, stacked.start)


@companion.register
def _companion(route: Windowed, data: Any, function: Any, beta: Array, equations: int) -> Any:
    return windowed(data, route.psi.with_function(function, equations), beta)


@route_like.register
def _route_like(route: Windowed, data: Any, psi: Psi, beta: Array) -> Any:
    return windowed_with_sums(data, psi, beta)
