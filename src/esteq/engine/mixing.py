"""Find out whether rows of ψ depend on other rows, by changing some rows and watching the rest.

B = mean ψψᵀ is right only if each row is its unit's whole influence. Lags keep that, and so does
any dependence inside the covariance's own clusters.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.engine.agreement import agree, departure, nudged, spread_rows
from esteq.engine.batching import Batched
from esteq.engine.route import Change, Route
from esteq.errors import PsiError
from esteq.inputs.matrices import dense

_EVERY_ROW = """\
Each row of psi depends on the other rows{where}, as it does with x.mean(), w / w.sum(), a risk set, or an \
equation that sums over rows. The sandwich would ignore that, and its errors would be wrong.
If the statistic is an estimate, stack its equation:
    def psi(x, y, t):
        return {{"mean": x - t["mean"], "ratio": y / t["mean"] - t["ratio"]}}
If it is a known constant, compute it outside psi (or pass weights=):
    centre = x.mean()
    def psi(x, y, ratio):
        return y / centre - ratio
An equation such as np.mean(y1 - y0) - t must be given by row: y1 - y0 - t.
If each row already is its unit's whole influence, say so with influence_rows=True."""

_IN_GROUPS = """\
Rows of psi depend on other rows{where}: changing row {changed} changes row {other}{clusters}. The sandwich \
would ignore that, and its errors would be wrong.
Cluster on the groups inside which rows are combined:
    esteq.fit(psi, ..., cluster=groups)
or have psi return one row for each group. If each row already is its unit's whole influence, say so with \
influence_rows=True."""


class _Probe:
    """Which rows of ψ change when some rows of its inputs do."""

    def __init__(self, scores: Callable[[Change], Array], inputs: int, units: Array | None) -> None:
        self._scores, self.inputs = scores, inputs
        self._actual = scores(lambda column: column).copy()
        self.n = len(self._actual)
        self.units, self.aligned = units, inputs == self.n
        self._kin = None
        if units is not None and self.aligned:  # a label that is changed must stay inside its unit
            _, first, codes = np.unique(units, return_index=True, return_inverse=True)
            self._kin = first[codes]

    def _changed(self, column: Array, rows: Array, upward: bool, labels_too: bool) -> Array:
        changed = column.copy()
        some = column[:: 1 + len(column) // 2000]
        continuous = column.dtype.kind == "f" and (np.nan_to_num(some) % 1).any(axis=0)
        if labels_too and not np.all(continuous):
            if self._kin is not None:
                changed[rows] = column[self._kin[rows]]
            else:
                unlike = (column != column[rows[0]]).reshape(len(column), -1).any(axis=1)
                changed[rows] = column[unlike.argmax()]
        if np.any(continuous):
            extreme = np.fmax if upward else np.fmin
            edge = extreme.reduce(np.where(np.isfinite(some), some, np.nan), axis=0)
            moved = 0.63 * column[rows] + 0.37 * edge
            changed[rows] = moved if np.all(continuous) else np.where(continuous, moved, changed[rows])
        return changed

    def moved(self, rows: Array, upward: bool = True) -> Array:
        """The size of the change in each row of ψ."""
        for labels_too in (True, False) if self.aligned else (False, True):
            try:
                scores = self._scores(lambda x, too=labels_too: self._changed(x, rows, upward, too))  # type: ignore[misc]
            except Exception:  # ψ cannot run on such labels
                continue
            if scores.shape == self._actual.shape:
                sizes = departure(self._actual, scores)
                if self.aligned or sizes.max() > 1e-10:
                    return np.where(sizes > 1e-10, sizes, 0)
        return np.zeros(self.n)

    def reached(self, row: int) -> tuple[int, Array]:
        """One row's own row of ψ, and those outside that unit which it reaches by more than a trace."""
        sizes = self.moved(np.array([row]))
        own = row if self.aligned else int(sizes.argmax())
        sizes[own if self.units is None else self.units == self.units[own]] = 0
        rows = np.flatnonzero(sizes > 0.01 * sizes.max())
        if len(rows) == 1 and self.inputs >= 1.5 * self.n:
            rows = rows[:0]  # its label was changed, so it moved to another group
        return own, rows[np.argsort(-sizes[rows], kind="stable")]

    def spill(self) -> Array:
        """Rows that change when only other units do."""
        codes = np.arange(self.n) if self._kin is None else self._kin
        half, other = np.random.default_rng(0).random((2, self.n))[:, codes] < 0.5
        spilt = np.zeros(self.n, bool)
        for chosen, upward in ((half, True), (~half, False), (other, True)):
            if chosen.any():
                spilt |= (self.moved(np.flatnonzero(chosen), upward) > 0) & ~chosen
        return np.flatnonzero(spilt)

    def fault(self) -> dict[str, int] | None:
        """None if the rows are valid; two rows that depend on each other; or nothing if all rows do."""
        suspects = spread_rows(self.inputs, min(6, self.inputs)).tolist()
        if self.aligned:
            if not len(spilt := self.spill()):
                return None
            middle = int(spilt[len(spilt) // 2])
            suspects = [middle, max(middle - 1, 0), *suspects]
        offsets = {}
        for row in dict.fromkeys(suspects):
            own, reached = self.reached(row)
            if len(reached) > max(self.n // 3, 1):
                return {}
            if self.aligned and len(reached) and row in self.reached(int(reached[0]))[1]:
                return {"changed": row, "other": int(reached[0])}
            offsets[row] = self._signed(reached - own)
        return None if self._are_lags(list(offsets.values())) else {}

    def _signed(self, offsets: Array) -> Array:
        return (offsets + self.n // 2) % self.n - self.n // 2

    def _are_lags(self, offsets: list[Array]) -> bool:
        """Whether rows reach others at the same few distances, which explain all that a run of rows reaches."""
        seen, counts = np.unique(np.concatenate(offsets), return_counts=True)
        lags = np.append(seen[(counts > 1) | (abs(seen) <= 3)], 0)
        low, high = 2 * lags.min() - 2, 2 * lags.max() + 2
        if np.ptp(lags) > max(self.n // 3, 1) or ((seen < low) | (seen > high)).any():
            return False
        run = np.arange(self.inputs * 3 // 8, self.inputs // 2 + 1)
        sizes = self.moved(run)
        if not self.aligned:
            return self.n <= 16 or (sizes > 0.01 / self.n).mean() <= 0.9
        sizes[run if self.units is None else np.isin(self.units, self.units[run])] = 0
        beyond = self._signed(np.flatnonzero(sizes > 0.01 * sizes.max()) - run[0])
        return len(lags) > 1 and bool(
            ((low <= beyond) & (beyond < len(run) + high)).all() or high - low > self.n / 2
        )

    def moves_with_the_parameters(self) -> bool:
        """Whether rows mix in more than statistics of single columns, which in a closure are known constants.

        Shuffling each column leaves those alone. An equation without data must not see the data at all.
        """
        chosen = (
            np.random.default_rng(0).random(self.n)[slice(None) if self._kin is None else self._kin] < 0.5
        )
        rows, turns = np.flatnonzero(chosen), itertools.count(1)

        def shuffled(column: Array) -> Array:
            changed = column.copy()
            if column.dtype.kind == "f" and (np.nan_to_num(column) % 1).any():
                changed[rows] = column[np.roll(rows, next(turns))]
            return changed

        try:
            if (departure(self._actual, self._scores(shuffled))[~chosen] > 1e-9).any():
                return True
            constant = np.ptp(self._actual, axis=0) == 0
            if not constant.any():
                return False
            return bool(
                self._scores(lambda x: self._changed(x, rows, True, False))[0, constant].tolist()
                != self._actual[0, constant].tolist()
            )
        except Exception:  # ψ cannot run on such data
            return False


def _stands_alone(route: Route, beta: Array) -> bool:
    """Whether a few rows give the same ψ without the others, which settles the matter in two small calls."""
    psi, n = route.psi, route.arrangement.n
    if route.name == "general" or psi.n_data != n or n < 4 * route.arrangement.q + 8:
        return False
    rows, point = spread_rows(n, min(n, 1024))[::-1], route.at(beta)
    try:
        scores = dense(point.scores(rows))
        for half in (0, 1):  # two that share no row cannot both hold an extreme value
            _, alone = psi.on_rows(rows[half::2]).arranged(beta)
            if not agree(scores[half::2], dense(alone)):
                return False
    except Exception:  # ψ needs all the rows
        return False
    return True


def _averages_the_parameters(route: Route, beta: Array) -> bool:
    """Whether a closure reduces a whole column to a number that differs between two values of β."""
    seen: list[list[bytes]] = []

    class Watched(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            result = getattr(ufunc, method)(
                *(np.asarray(x) if type(x) is Watched else x for x in inputs), **options
            )
            n = route.arrangement.n
            if method == "reduce" and n in self.shape and n not in np.shape(result) and ufunc is np.add:
                seen[-1].append(np.asarray(result).tobytes())
            return result.view(Watched) if isinstance(result, np.ndarray) else result

    for point in (beta, nudged(beta)):
        seen.append([])
        with suppress(Exception):  # ψ cannot run on such arrays
            route.with_constants_changed(point)(lambda column: column.view(Watched))  # type: ignore[misc]
        if not seen[-1]:
            return False
    return seen[0] != seen[1]


def require_independent(route: Route, beta: Array, units: Callable[[], Array | None]) -> None:
    psi, arrangement = route.psi, route.arrangement
    if isinstance(psi.function, Batched) or _stands_alone(route, beta):
        return
    probes = []
    if psi.n_data is not None:
        probes.append((lambda change: dense(psi.changed(change).matrix(beta, arrangement)), psi.n_data))
    if (closed_over := route.with_constants_changed(beta)) is not None:
        probes.append((closed_over, arrangement.n))
    groups = units() if probes else None
    for scores, inputs in probes:
        probe = _Probe(scores, inputs, groups)
        unseen = scores is closed_over and route.name == "numeric"
        if unseen and not (probe.moves_with_the_parameters() or _averages_the_parameters(route, beta)):
            continue
        if (fault := probe.fault()) is not None:
            where = f" ({route.reason})" if route.name == "general" else ""
            clusters = "" if groups is None else ", which is in another cluster"
            raise PsiError(
                (_IN_GROUPS if fault else _EVERY_ROW).format(where=where, clusters=clusters, **fault)
            )
