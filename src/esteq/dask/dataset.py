"""Partitions as rows of ψ, and the check that they are still those that were fitted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from esteq._types import Array
from esteq.compiler.agreement import spread_rows
from esteq.dask.first_pass import Census, Part
from esteq.dask.jobs import AtHome, Job
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.route import Arguments
from esteq.data.arrays import Table
from esteq.errors import InputError
from esteq.system.pool import add


@dataclass(frozen=True, eq=False)
class Witness:
    """What a pass of the fit found in each partition, and how to `measure` that again."""

    measure: Callable[[int, Part], Any]
    found: Mapping[int, Array]
    slack: Array

    def check(self, number: int, part: Part) -> None:
        if not (abs(self.measure(number, part) - self.found.get(number, 0)) <= self.slack).all():
            raise InputError(
                "The data have changed since the fit: psi no longer has the same values at the estimates. "
                "Fit again, and call .persist() first on data that are drawn at random."
            )


class Dataset:
    """Partitions, and how to `read` each as rows of ψ."""

    def __init__(self, partitions: Partitions, census: Census, read: Callable[[Piece], Part]) -> None:
        self.partitions, self.census, self._read = partitions, census, Job(read)
        self._sample = AtHome(read(census.sample.piece))
        self.witness: Witness | None = None  # once there is a fit

    @property
    def sample(self) -> Part:
        """The rows that the census drew."""
        return self._sample.value

    def few(self, size: int) -> tuple[Arguments, int]:
        """ψ's arguments on at most `size` rows of the sample, and how many rows that is."""
        part = self.sample
        rows = spread_rows(part.rows.n, min(size, part.rows.n))
        taken = {key: x.take(rows) if isinstance(x, Table) else x[rows] for key, x in part.data.items()}
        return taken, len(rows)

    def add(self, f: Callable[..., Any], beside: Mapping[str, Any] | None = None) -> Any:
        """One pass: the sum of `f(number, part, *pieces)`, with a piece of each column `beside`."""
        names = list(beside or ())

        def task(number: int, piece: Piece) -> Any:
            others = [piece.pop(("beside", name)) for name in names]
            return f(number, self._read(piece), *others)

        return self.partitions.add(task, add, beside)

    def stack(self, f: Callable[[int, Part], Array], shape: tuple[int, ...] = ()) -> Any:
        """A Dask array whose rows in each partition are `f(number, part)`."""
        checked = self.checking(f)
        return self.partitions.stack(
            lambda number, piece: checked(number, self._read(piece)), self.census.lengths, shape
        )

    def checking(self, f: Callable[[int, Part], Any]) -> Callable[[int, Part], Any]:
        """`f`, refusing a partition that has changed since the fit."""

        def checked(number: int, part: Part) -> Any:
            if self.witness is not None:
                self.witness.check(number, part)
            return f(number, part)

        return checked
