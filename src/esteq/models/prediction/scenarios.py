"""The designs at which a regression predicts: new rows, and the fit's own with some values changed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import Table, as_data, as_numbers, is_sparse, library
from esteq.data.labelled import position
from esteq.data.lazy import if_at_hand
from esteq.data.rows import Rows, pandas_index
from esteq.errors import InputError, listing, unknown
from esteq.linalg.matrices import dense
from esteq.linalg.tolerances import EPS
from esteq.models.inputs.from_arrays import as_matrix
from esteq.models.inputs.sample import Sample
from esteq.models.inputs.selection import Selection

if TYPE_CHECKING:
    from esteq.data.formula.terms import Factor

Setting = tuple[Any, Any]  # a design matrix and its offset
STEP = 1e-5  # of a central difference, in standard deviations
_LEAST_SCALE = 1e-3  # in standard deviations; a step in proportion to a smaller value is lost in rounding
_ROUNDING = 100 * EPS  # relative; in the value of a term
_VARIABLE = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?![\w.(]|=[^=])")  # no function, module or keyword
_FINER, _MAX_REFINEMENTS = 100, 30  # enough to find the slope of a logarithm at 1e-60


class NewRows(NamedTuple):
    """Rows to predict for."""

    X: Any
    offset: Any
    selection: Selection

    @property
    def labels(self) -> Any:
        rows = self.selection.rows
        return range(rows.n) if rows.index is None else rows.index

    def numbers(self, value: Any, what: str) -> Array:
        """A finite number for each row, from one number, a column or a column's name."""
        n = self.selection.rows.n
        is_one = not isinstance(value, str) and np.ndim(value) == 0
        values = as_numbers(np.full(n, value) if is_one else self.selection.align(value, what), what)
        if not np.isfinite(values).all():
            raise InputError(f"{what} must be one number, or a finite number for each of the {n} rows.")
        return values


def to_predict(sample: Sample, new: Any, offset: Any) -> NewRows:
    """Some new rows, or else the sample's own."""
    source, design = sample.source, sample.designs["X"]
    if offset is not None and sample.offset is None:
        raise InputError("The model was fitted without an offset, so its predictions take none.")
    if new is None:
        rows = NewRows(sample.X, sample.offset, sample.selection)
    elif source is None:
        X = _new_matrix(sample, new)
        rows = NewRows(X, None, Selection(Rows(X.shape[0], pandas_index(new) if np.ndim(new) == 2 else None)))
    else:
        scenario = source.other(new, [*design.encoding.factors, *source.offsets])
        is_in_frame = offset is None and source.offsets and source.offset_is_in_frame
        rows = NewRows(scenario.matrix(design), scenario.offset() if is_in_frame else None, scenario)
    if offset is not None:
        return rows._replace(offset=rows.numbers(offset, "offset"))
    if rows.offset is None and sample.offset is not None:
        raise InputError("The model has an offset. Give that of the new rows as offset=, or 0 for a rate.")
    return rows


def _new_matrix(sample: Sample, new: Any) -> Any:
    """Rows of X. Where its columns have names, those of a frame or of one row are matched with them."""
    labels, width = sample.designs["X"].labels, sample.X.shape[1]
    if labels and isinstance(table := as_data(new), Table):
        if absent := [label for label in labels if label not in table.columns]:
            raise InputError(
                f"The new data lack {listing(absent)}. This model was given a design matrix and no formula, so "
                "give new rows with the columns of that matrix."
            )
        new = table.select(labels)
    X = as_matrix(new, "The new data").X
    if np.ndim(new) == 1 and width > 1:
        X, index = X.T, pandas_index(new)
        if labels and index is not None and set(labels) & set(names := tuple(map(str, index))):
            X = X[:, position(names, list(labels))]
    if X.shape[1] != width:
        raise InputError(f"The new data have {X.shape[1]} columns, but X has {width}. Give the same columns.")
    if not np.isfinite(X.data if is_sparse(X) else X).all():
        raise InputError("The new data have missing or infinite values. Drop or fill them.")
    return X


def _variables(sample: Sample) -> list[str]:
    encoding = sample.designs["X"].encoding
    return list(sample.names) if encoding is None else encoding.variables


def setting(sample: Sample, values: Mapping[str, Any]) -> Setting:
    """The design and offset of the sample's rows, with other values in some columns."""
    known = _variables(sample) + ([] if sample.source is None else sample.source.offset_variables)
    for name in values:
        if name not in known:
            raise unknown("variable of the model", name, known)
    if not values:
        return sample.X, sample.offset
    if sample.source is not None:
        scenario, offset = sample.source.changed(values), sample.offset
        if not values.keys().isdisjoint(sample.source.offset_variables):
            offset = offset + (scenario.offset() - sample.source.changed({}).offset())
        return scenario.matrix(sample.designs["X"]), offset
    values = _with_related_columns(sample.designs["X"].labels or (), values)
    X = sample.X.tolil() if is_sparse(sample.X) else sample.X.astype(float)
    for name, value in values.items():
        column = sample.selection.align(value, name) if np.ndim(value) else np.full(sample.rows.n, value)
        X[:, [known.index(name)]] = as_numbers(column, name)[:, None]
    return X.tocsr() if is_sparse(X) else X, sample.offset


def _with_related_columns(labels: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the columns of a matrix, which a formula may have made, as the names of its columns show.

    A dummy stands for its level, so the others of its factor become zero. Any other relation is refused.
    """
    related = {}
    for name, other in product(values, (label for label in labels if label not in values)):
        stem, bracket, level = name.partition("[")
        is_sibling = bool(bracket) and other.startswith(stem + "[") and ":" not in other
        if is_sibling and level.startswith("T."):
            related[other] = 0
        elif (
            (is_sibling and (stem.endswith(")") or not level[0].isdigit()))
            or _share_a_variable(name, other)
            or (
                re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", other) and re.search(r"[:*^]|\w\(", other)
            )
        ):
            raise InputError(
                f"{other!r} changes with {name!r}, and a design that is given as columns cannot follow that. "
                "Fit the model with esteq and a formula, or set both in average_prediction."
            )
    return {**related, **values}


def _share_a_variable(first: str, second: str) -> bool:
    """Whether two columns are named for functions of one variable, as `I(x - 10)` and `log(x)` are."""
    inside = [set(_VARIABLE.findall(name.partition("(")[2].rpartition(")")[0])) for name in (first, second)]
    are_calls = all(
        re.match(r"(np\.\w+|I|log|sqrt|exp|center|scale|standardize)\(", x) for x in (first, second)
    )
    return are_calls and not inside[0].isdisjoint(inside[1])


def grid(sample: Sample, at: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each combination of the values in `at`, under its name. A Series with the data's rows is one choice."""
    at = {} if at is None else at if pandas_index(at) is None or np.ndim(at) > 1 else dict(at)
    if not isinstance(at, Mapping):
        raise InputError(
            f"at must be a dict of columns and values, such as {{'dose': [0, 1]}}, or a Series such as "
            f"frame[columns].mean(); got {at!r}."
        )
    shapes = if_at_hand(lambda: [(sample.given.n,), (sample.rows.n,)], list)
    by_row = {name for name, x in at.items() if library(x) and np.shape(x) in shapes}
    for name in by_row:
        try:
            sample.given.check(at[name], len(at[name]), name)
        except InputError:
            raise InputError(
                f"at[{name!r}] gives each row a value, so it needs the index of the data, with all "
                f"{sample.given.n:,} rows in their order. Use .reindex; or, for a list of choices, .tolist()."
            ) from None
    if functions := [name for name, value in at.items() if callable(value)]:
        raise InputError(f"at has a function for {listing(functions)}. Give a Series with each row's value.")
    choices = (list(x) if np.ndim(x) and name not in by_row else [x] for name, x in at.items())
    points = [dict(zip(at, values, strict=True)) for values in product(*choices)]
    if not points:
        raise InputError("at has an empty list of values.")

    def words(point: Mapping[str, Any]) -> str:
        return ", ".join(
            f"{name} as given" if name in by_row else f"{name} = {x}" for name, x in point.items()
        )

    return [(words(point), point) for point in points]


def contrasts(
    sample: Sample, variables: str | Sequence[str] | None, at: Mapping[str, Any]
) -> Iterator[tuple[str, Setting, Setting, Any]]:
    """For each effect: its name, the two settings that it compares, and the distance between them."""
    encoding = sample.designs["X"].encoding
    known = _variables(sample) if encoding is None else encoding.regressors
    chosen = [variables] if isinstance(variables, str) else known if variables is None else list(variables)
    found = False
    for name in chosen:
        if name not in known:
            raise unknown("variable of the model", name, known)
        values, levels = _values(sample, name)
        if levels is None:
            high, low = _neighbours(sample, name, values)  # which refuses a term that only jumps
            if name in at:
                high, low = _neighbours(sample, name, values, at[name])
            span = high - low if sample.source is None else sample.source.take(high - low)
            pair = [setting(sample, {**at, name: value}) for value in (high, low)]
            yield name, pair[0], pair[1], span
        elif len(levels) > 1:
            first = setting(sample, {**at, name: levels[0]})
            for level in levels[1:]:
                label = name if levels == [0, 1] else f"{name}: {level} vs {levels[0]}"
                yield label, setting(sample, {**at, name: level}), first, 1.0
        found |= levels is None or len(levels) > 1
    if not found:
        raise InputError(
            f"There is no effect to report: none of {listing(chosen) or 'the regressors'} varies."
        )


def _values(sample: Sample, name: str) -> tuple[Any, list[Any] | None]:
    """A variable's values on every row that `setting` needs, and its levels if it is discrete."""
    if sample.source is None:
        values = used = dense(sample.X[:, [sample.names.index(name)]])[:, 0]
    else:
        values, used = sample.source.frame[name], sample.source.take(sample.source.frame[name])
    used = used if sample.counts is None else used[sample.counts > 0]
    if sample.source is not None and (levels := sample.designs["X"].encoding.levels(name, used)):
        return values, levels
    if used.dtype.kind not in "biuf":
        raise InputError(f"{name!r} does not hold numbers, so it has no slope. Name the other variables.")
    if used.min() == used.max():
        return values, [used[0]]
    return values, np.array([0, 1], used.dtype).tolist() if np.isin(used, (0, 1)).all() else None


def _neighbours(sample: Sample, name: str, values: Array, at: Any = None) -> tuple[Array, Array]:
    """Points just above and below each value, or `at`, between which every term is as good as straight."""
    source, encoding = sample.source, sample.designs["X"].encoding
    factors = [] if source is None else [*encoding.factors, *source.offsets]
    factors = [f for f in factors if f.calls is not None and name in f.variables]
    lagged = any(factor.looks_along_rows for factor in factors)
    used = (values if source is None or lagged else source.take(values)).astype(float)
    least, most, spread = np.nanmin(used), np.nanmax(used), np.nanstd(used)
    centre = values.astype(float) if at is None else np.full(len(values), at, float)
    if source is None or not factors:
        return centre + STEP * spread, centre - STEP * spread

    feet, tops = [0.0] if least >= 0 else [], []
    if any(factor.learns for factor in factors):
        bounds = [learnt for learnt in encoding.state.values() if lagged and "upper_bound" in learnt]
        feet += [least, *(learnt["lower_bound"] for learnt in bounds)]
        tops += [most, *(learnt["upper_bound"] for learnt in bounds)]

    def ends(step: Array) -> tuple[Array, Array]:
        """A difference that would cross zero, or leave the range of a spline, lies all on one side."""
        at_foot = np.any([(foot <= centre) & (centre - step < foot) for foot in feet], axis=0)
        at_top = np.any([(centre <= top) & (top < centre + step) for top in tops], axis=0)
        inwards = 1.0 * at_foot - at_top
        return centre + step * (1 + inwards), centre - step * (1 - inwards)

    def term(factor: Factor, points: Array) -> Array:
        column = source.changed({name: points}).evaluated([factor]).values[factor.text].column
        if not isinstance(column, np.ndarray):
            raise _jumps(factor, name)
        return column.astype(float).reshape(sample.rows.n, -1)

    # Were all rows to move alike, x.diff() would not move at all.
    share = np.random.default_rng(0).uniform(0.5, 1, len(values)) if lagged else 1.0

    def slopes(factor: Factor, step: Array) -> Array:
        above, below = (term(factor, centre + share * (end - centre)) for end in ends(step))
        return (above - below) / source.take(2 * step)[:, None]

    def refined(factor: Factor, step: Array) -> Array:
        """Each row's step, shrunk until a finer one gives the same slope. At a jump, it never does."""
        own, slope = np.ma.masked_invalid(term(factor, values)), slopes(factor, step)
        if at is None and not (abs(slope) > 0).any():
            raise _jumps(factor, name)
        typical = own.std(axis=0).filled(0) / spread
        # Rounding comes from the term, from the variable, and from any constant inside it, as in log(1 + x).
        size = abs(own).max(axis=0).filled(0) + abs(source.take(centre)[:, None] * slope) + 1
        rounding = _ROUNDING * size / source.take(step / _FINER)[:, None]
        for _ in range(_MAX_REFINEMENTS):
            gaps = (abs(slopes(factor, step / _FINER) - slope) - rounding) / (abs(slope) + typical)
            settled = not (gaps > STEP).any()  # the finer step is then kept wherever it gains digits
            bent = source.positions[(gaps > (STEP**2 if settled else STEP)).any(axis=1)]
            step[slice(None) if lagged and len(bent) else bent] /= _FINER
            if settled:
                return step
            if (step[bent] < _FINER * _ROUNDING * abs(centre[bent])).any():
                break
            slope = slopes(factor, step)
        raise _jumps(factor, name)

    step = STEP * np.clip(abs(centre), _LEAST_SCALE * spread if least > 0 else spread, spread)
    if lagged:  # a row's prediction moves with other rows, so all must take one step
        step[:] = np.nanmin(step)
    with np.errstate(all="ignore"):  # a row that does not count may have any value
        for factor in factors:
            step = refined(factor, step)
    return ends(step)


def _jumps(factor: Factor, name: str) -> InputError:
    return InputError(
        f"The term {factor.text} jumps as {name!r} changes, so there is no derivative. "
        "Compare values of it with average_prediction, or name the other variables."
    )
