"""Read what ψ returns as rows and equations, or say why it cannot be."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.data.arrays import is_sparse
from esteq.data.lazy import refuse_stray
from esteq.data.params import Layout
from esteq.errors import PsiError, listing

Blocks = list[tuple[str, Any]]

_NESTED = list, tuple, Mapping
_SUMMED = (
    "psi returned shape {shape}, which looks already summed over the rows. The sandwich needs one row for "
    "each observation: return X * r[:, None] rather than X.T @ r, and y - mu rather than np.sum(y - mu)."
)
TWO_SAMPLES = """\
If they are two samples, fit each and join the estimates:
    both = esteq.stack({"u": fit_u, "v": fit_v}, units="independent")
or fit one first, and give its estimates to the psi of the other, which finds them in t["v"]:
    esteq.fit(psi, u, init={"b": 0}, given={"v": fit_v}, units="independent")"""


def is_refusal(value: Any) -> bool:
    """Whether a function has marked its parameters as impossible, as by `return -np.inf if sigma <= 0 else rows`."""
    return not value.shape and not np.isfinite(value)


def blocks_of(returned: Any, layout: Layout) -> Blocks:
    """The arrays in a return value, each with its key. A key that `init` has too takes its place there."""
    return (
        _walk(returned, layout, ()) if isinstance(returned, _NESTED) or returned is None else [("", returned)]
    )


def _walk(value: Any, layout: Layout, path: tuple[Any, ...]) -> Blocks:
    if isinstance(value, Mapping):
        inside = (part.path[len(path) :] for part in layout.parts if part.path[: len(path)] == path)
        order = dict.fromkeys(rest[0] for rest in inside if rest)
        others = (key for key in value if key not in order)
        keys = [key if key in value else next(others) for key in order] if len(order) == len(value) else value
        return [block for key in keys for block in _walk(value[key], layout, (*path, key))]
    if isinstance(value, list | tuple):
        return [block for item in value for block in _walk(item, layout, path)]
    if value is None:
        raise PsiError("psi returned None. It must return its equations, with a row per observation.")
    return [(".".join(map(str, path)), value)]


@dataclass(frozen=True)
class Arrangement:
    """Where the rows are in each block. A block without a row axis holds equations without data."""

    n: int
    shapes: tuple[Shape, ...]
    axes: tuple[int | None, ...]
    keys: tuple[str, ...]
    listed_rows: bool = False  # the blocks are themselves the rows

    @cached_property
    def widths(self) -> list[int]:
        return [_width(shape, axis) for shape, axis in zip(self.shapes, self.axes, strict=True)]

    @cached_property
    def q(self) -> int:
        """The number of equations."""
        return self.widths[0] if self.listed_rows else sum(self.widths)

    def equation(self, place: int) -> str:
        """An equation as the user knows it."""
        keys = [key for key, width in zip(self.keys, self.widths, strict=True) for _ in range(width)]
        if place >= len(keys) or not (key := keys[place]):
            return f"equation {place}"
        return f"equation {key!r}" if keys.count(key) == 1 else f"equation '{key}[{keys[:place].count(key)}]'"

    def matrix(self, values: Sequence[Any]) -> Any:
        """The (n, q) array, from the blocks' values."""
        if self.axes == (0,) and len(self.shapes[0]) == 2:
            return values[0]
        if self.listed_rows:
            return np.reshape(values, (self.n, -1))
        if self.axes == (1,) and len(self.shapes[0]) == 2:
            return values[0].T
        columns = [
            np.broadcast_to(np.ravel(value), (self.n, np.size(value)))
            if axis is None
            else (np.moveaxis(value, axis, 0) if axis else value).reshape((self.n, -1))
            for value, axis in zip(values, self.axes, strict=True)
        ]
        return columns[0] if len(columns) == 1 else side_by_side(*columns)


def side_by_side(*columns: Any) -> Any:
    """Join matrices, keeping them sparse if any is."""
    if all(isinstance(part, np.ndarray) for part in columns):
        return np.concatenate(columns, axis=1)
    from scipy import sparse

    return sparse.hstack([sparse.csr_array(part) for part in columns], format="csr")


def _width(shape: Shape, axis: int | None) -> int:
    return math.prod(size for place, size in enumerate(shape) if place != axis)


def readings(keys: tuple[str, ...], shapes: tuple[Shape, ...], n_data: int | None) -> list[Arrangement]:
    """The ways to read blocks of these shapes as rows, the likeliest first."""
    sizes = [n_data, *(shape[0] for shape in shapes if shape), *(shape[-1] for shape in shapes if shape)]
    found = [
        Arrangement(n, shapes, tuple(shape.index(n) if n in shape else None for shape in shapes), keys)
        for n in dict.fromkeys(sizes)
        if n is not None and any(n in shape for shape in shapes)
    ]
    if len(shapes) > 1 and len(set(shapes)) == 1 and len(shapes[0]) <= 1 and not any(keys):
        found.append(Arrangement(len(shapes), shapes, (None,) * len(shapes), keys, listed_rows=True))
    return found


@lru_cache(maxsize=256)
def arrange(
    keys: tuple[str, ...],
    shapes: tuple[Shape, ...],
    equations: int,
    n_data: int | None,
    extra: bool,
    repeats: int | None,
) -> Arrangement:
    """Find the rows, given how many `equations` are needed; with `extra` there may be more.

    Rows usually outnumber the equations. They need not where there are `repeats` of them and each stands for
    several, or where they are the data's own, as in a stack with a parameter for each of many times.
    """
    found = readings(keys, shapes, n_data)
    fitting = [reading for reading in found if (equations <= reading.q if extra else reading.q == equations)]
    usual = (reading for reading in fitting if reading.n > reading.q or reading.n == repeats)
    wide = (reading for reading in fitting if not extra and reading.n > 1 and n_data in (None, reading.n))
    if (reading := next(usual, None) or next(wide, None)) is None:
        raise PsiError(_fault(found, shapes, equations, n_data, extra))
    return reading


def _fault(
    readings: list[Arrangement], shapes: tuple[Shape, ...], p: int, n_data: int | None, extra: bool
) -> str:
    shown = listing(shapes) or "()"
    if n_data == 1:
        return "There is one row of data. Standard errors need more rows."
    if sum(map(math.prod, shapes)) == p or not readings:
        return _SUMMED.format(shape=shown)
    for shape in shapes:
        if len(shape) >= 2 and shape[0] == shape[1] > p:
            return (
                f"psi returned shape {shape}: an (n, 1) column met an (n,) vector, and NumPy broadcast them "
                "to n by n. Flatten the column with .ravel(), or give the vector a second axis with [:, None]."
            )
    if len(lengths := sorted({max(shape) for shape in shapes if max(shape, default=0) > p})) > 1:
        return f"The blocks that psi returned have unequal numbers of rows, {listing(lengths)}. {TWO_SAMPLES}"
    reading = next((r for r in readings if r.q == p and r.n != n_data), readings[0])
    if reading.q == p or (extra and reading.n == n_data and reading.q >= reading.n):
        return (
            f"psi returned {reading.n} rows of {reading.q} equations: no more rows than parameters. "
            "Standard errors need more rows; use more data or a smaller model."
        )
    remedy = "With more equations than parameters, use esteq.gmm." if reading.q > p else ""
    return (
        f"psi returned shape {shown}, which is {reading.n} rows of {reading.q} equations, but init has "
        f"{p} parameters. {remedy or 'Return one equation for each parameter.'}"
    )


def as_block(value: Any) -> Any:
    """A plain block as an array of floats."""
    if type(value) is np.ndarray and value.dtype == float:
        return value
    if is_sparse(value):
        return value.tocsr()
    refuse_stray(value)
    if hasattr(type(value), "conf_int"):
        raise PsiError(
            "psi computes with an esteq estimate. Pass that fit as given= to carry its error, or use its "
            ".params to take it as known."
        )
    if np.ma.is_masked(value):
        value = value.filled(np.nan)
    block: Array = np.asarray(value)
    if block.dtype.kind not in "biufO":
        raise PsiError(f"psi returned values of type {block.dtype}, but it must return real numbers.")
    return block.astype(float, copy=False)
