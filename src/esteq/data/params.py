"""Parameters in the user's structure, and as one flat vector with names."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.data.arrays import NUMERIC, as_data
from esteq.data.effects import Effects
from esteq.data.labelled import with_labels
from esteq.data.rows import pandas_index
from esteq.errors import InputError, listing, unknown

Path = tuple[Any, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The values of a nested dict, each with the keys that lead to it."""
    if type(tree) is not np.ndarray and isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from leaves(branch, (*path, key))
    else:
        yield path, tree


@dataclass(frozen=True)
class Part:
    """One number or array among the parameters."""

    path: Path
    start: int
    shape: Shape
    labels: tuple[str, ...] | None = None

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))

    def lies_under(self, key: str) -> bool:
        """Whether `key` spells its path, or the first steps of it. A step may have a dot of its own, as 1.5 does."""
        return any(".".join(map(str, self.path[:steps])) == key for steps in range(len(self.path) + 1))

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def cut(self, vector: Any) -> Any:
        if not self.shape:
            return vector[self.start]
        piece = vector if self.shape == vector.shape else vector[self.span].reshape(self.shape)
        return piece if self.labels is None else with_labels(piece, self.labels)

    def names(self, stem: str, columns: Mapping[int, str]) -> list[str]:
        if not self.shape:
            return [self.key or stem]
        key, names = self.key, []
        for place, (first, *rest) in enumerate(itertools.product(*map(range, self.shape)), self.start):
            label = self.labels[first] if self.labels else columns.get(place)
            inside = str(first if label is None else label)
            for index in rest:
                inside += f", {index}"
            names.append(f"{key or stem}[{inside}]" if label is None or key or rest else inside)
        return names


@dataclass(frozen=True)
class Layout:
    """How a flat vector maps to the number, array or nested dict that ψ expects."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, tree: Any) -> Layout:
        """The layout of parameters that are already in the structure that ψ gets."""
        parts: list[Part] = []
        for path, value in leaves(tree):
            start = parts[-1].span.stop if parts else 0
            parts.append(Part(path, start, np.shape(value), getattr(value, "columns", None) or None))
        return cls(tuple(parts))

    @property
    def size(self) -> int:
        return self.parts[-1].span.stop

    def without(self, keys: Container[Any]) -> Layout:
        """The layout that is left when some keys of the outer dict go."""
        parts: list[Part] = []
        for part in self.parts:
            if part.path[0] not in keys:
                parts.append(replace(part, start=parts[-1].span.stop if parts else 0))
        return Layout(tuple(parts) or (Part((), 0, (0,), None),))

    def unpack(self, vector: Any) -> Any:
        """The user's structure, filled from `vector`, which may be a recorded value."""
        return self.filled(lambda part: part.cut(vector))

    def filled(self, value_of: Callable[[Part], Any]) -> Any:
        """The user's structure, with a value for each part."""
        if not self.parts[0].path:
            return value_of(self.parts[0])
        tree: dict[Any, Any] = {}
        for part in self.parts:
            branch = tree
            for key in part.path[:-1]:
                branch = branch.setdefault(key, {})
            branch[part.path[-1]] = value_of(part)
        return tree

    def names(
        self, given: Sequence[str] | None = None, columns: Mapping[int, str] | None = None, stem: str = "beta"
    ) -> tuple[str, ...]:
        """Distinct names: those given, or else made of keys and the labels of the `columns` multiplied."""
        if given is None:
            names = [name for part in self.parts for name in part.names(stem, columns or {})]
            if columns and len(set(names)) < len(names):
                return self.names(stem=stem)
        else:
            names = [given] if isinstance(given, str) else [str(name) for name in given]
        if len(names) != self.size:
            raise InputError(f"names has {len(names)} entries, but there are {self.size} parameters.")
        if len(set(names)) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise InputError(f"More than one parameter is named {listing(repeated)}. Give distinct names.")
        return tuple(names)

    def locate(self, key: Any, names: Sequence[str]) -> list[int]:
        """The positions meant by a parameter's name, a key of `init` or a position."""
        if isinstance(key, int | np.integer):
            if not -self.size <= key < self.size:
                raise InputError(f"There is no parameter at position {key}: there are {self.size}.")
            return [int(key) % self.size]
        if key in names:
            return [names.index(key)]
        parts = [part for part in self.parts if part.lies_under(str(key))]
        if not parts:
            raise unknown("parameter", key, [*names, *(part.key for part in self.parts if part.key)])
        return [place for part in parts for place in range(part.span.start, part.span.stop)]


def flatten(init: Any, what: str = "init") -> tuple[Array, Layout]:
    """The values of a number, a sequence, a Series or a nested dict of those, and their layout."""
    parts, values, start = [], [], 0
    for path, value in leaves(init):
        if isinstance(value, Effects):
            raise InputError(
                f"Effects go directly under a key of {what}, beside the other parameters, as in "
                "{'beta': np.zeros(3), 'firm': Effects(firm)}. They work in fit, mle, minimize and sandwich."
            )
        array = value if type(value) is np.ndarray and value.dtype == float else np.asarray(as_data(value))
        if array.dtype.kind not in NUMERIC or not np.isfinite(array).all():
            where = what + "".join(f"[{key!r}]" for key in path)
            raise InputError(f"{where} must be a finite number, or an array or dict of them; got {value!r}.")
        index = pandas_index(value) if array.ndim == 1 else None
        labelled = index is not None and not all(label == place for place, label in enumerate(index))
        labels = tuple(map(str, value.index)) if labelled else None
        parts.append(Part(path, start, array.shape, labels))
        values.append(array.ravel())
        start += array.size
    if not start:
        raise InputError(f"{what} is empty. Give one starting value for each parameter.")
    return np.concatenate(values, dtype=float), Layout(tuple(parts))
