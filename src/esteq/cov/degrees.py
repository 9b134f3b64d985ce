"""Degrees of freedom from the units' own effects on a contrast, with no working model.

Let u be the effects of G units, scaled so that Σu² = 1. Two published arguments each give a ν:

- Satterthwaite (1946) matches the variance of Σu² to a χ²'s: 1/ν = (Σu⁴ − 1/G)/2. It sees units of unequal
  importance, but not that the error of a skewed estimate is small just when the estimate is far off.
- The Edgeworth expansion of a studentised mean (Hall, 1992) sees that. At 95% its two-sided coverage is
  about that of t with 1/ν = 1/(G − 1) + (Σu³)².

We blend the two. A few totals say little about how unequal clusters are, and their rows say more. So for
clusters 1/ν is averaged with Satterthwaite's for independent rows, Σw²/(Σw)², where w is the sum of the rows'
squared effects in a cluster. The blends are no theorems: their weights were chosen by simulation.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array

# Satterthwaite's share of the blend. With more, unequal units are counted twice, as they also show as skew.
_KURTOSIS_SHARE = 1 / 3
# Among this many units a squared skewness is half noise, and counts for half.
_SKEWNESS_UNITS = 10
_BATCH = 2**20  # numbers held at once


def blended_df(third: Array, fourth: Array, count: float, contrasts: int = 1, of_rows: Any = None) -> Array:
    """ν from (Σu³)² and Σu⁴, or their likes for several contrasts. It lies from contrasts + 1 to G − 1.

    `of_rows` is the 1/ν of clusters whose rows are independent.
    """
    q, least = contrasts, 1 / max(count - 1, 1)
    kurtosis = (fourth - q / count) / (q * (q + 1))
    skewness = count / (count + _SKEWNESS_UNITS) * third
    inverse = _KURTOSIS_SHARE * kurtosis + (1 - _KURTOSIS_SHARE) * least + skewness
    if of_rows is not None:
        inverse = (inverse + of_rows) / 2
    return 1 / np.maximum(np.minimum(inverse, 1 / (q + 1)), least)


def power_sums(effects: Array, copies: Array | None) -> Array:
    """Σu², Σu³ and Σu⁴ down each column, as three rows."""
    squares = effects * effects
    counted = squares if copies is None else squares * copies[:, None]
    return np.array([counted.sum(axis=0), *(np.einsum("ij,ij->j", counted, x) for x in (effects, squares))])


def df_from_sums(sums: Array, count: float, of_rows: Array | None = None) -> Array:
    """ν for each column of `power_sums`."""
    second = np.where(sums[0] > 0, sums[0], np.inf)
    return blended_df((sums[1] / second) ** 2 / second, sums[2] / second / second, count, 1, of_rows)


@dataclass(frozen=True, eq=False)
class Degrees:
    """Its fields are plain arrays, because results store them."""

    effects: Array  # (units, k): how far each moves the estimates
    copies: Array  # how many independent units each stands for
    roots: Array | None = None  # for clusters: rows with the same sums of squares as their rows' effects
    owners: Array | None = None  # the cluster of each of those, in order

    def plain(self) -> tuple[Any, ...]:
        return self.effects, self.copies, self.roots, self.owners

    def narrowed(self, directions: Array) -> Degrees:
        roots = None if self.roots is None else self.roots[:, directions]
        return Degrees(self.effects[:, directions], self.copies, roots, self.owners)

    @cached_property
    def _whitened(self) -> tuple[Array, Array]:
        """W and R with effects = WR, where the columns of W are orthonormal if copies are counted."""
        root = np.sqrt(self.copies)[:, None]
        axes, triangle = np.linalg.qr(self.effects * root)
        return axes / root, triangle

    def dfs(self, contrasts: Array) -> Array:
        """Those of each contrast on its own."""
        white, triangle = self._whitened
        rows, (units, k) = contrasts @ triangle.T, white.shape
        rows /= abs(rows).max(axis=1, keepdims=True)  # so that fourth powers cannot overflow
        if k**4 * (units + len(rows)) < units * len(rows):
            sums = _sums_by_tensors(white, self.copies, rows)
        else:
            step = max(1, _BATCH // units)
            sums = np.hstack(
                [power_sums(white @ rows[at : at + step].T, self.copies) for at in range(0, len(rows), step)]
            )
        return df_from_sums(sums, self.copies.sum(), self._of_rows(contrasts))

    def _in_clusters(self, values: Array) -> Array:
        assert self.owners is not None
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.owners, prepend=-1)))

    def _of_rows(self, contrasts: Array) -> Array | None:
        """Σw²/(Σw)² for each contrast."""
        if self.roots is None:
            return None
        white, triangle = np.linalg.qr(self.roots)
        rows, k = contrasts @ triangle.T, white.shape[1]
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        if k**4 < min(len(white), len(rows)):  # many predictions, in time linear in both
            scatters = np.hstack([self._in_clusters(white * column[:, None]) for column in white.T])
            return _quartic(rows, scatters.T @ scatters)
        parts = np.array_split(rows, 1 + len(rows) * len(white) // _BATCH)
        return np.concatenate([(self._in_clusters((white @ part.T) ** 2) ** 2).sum(axis=0) for part in parts])

    def df(self, contrasts: Array) -> float:
        """Those of the Wishart law that stands in for the contrasts' covariance, for Hotelling's T².

        The kurtosis is Mardia's (1970), and the skewness is that of Móri, Rohatgi and Székely (1993).
        """
        q, root = len(contrasts), np.sqrt(self.copies)[:, None]
        white = np.linalg.qr(self.effects @ contrasts.T * root).Q / root
        squares = np.vecdot(white, white)
        skew = (self.copies * squares) @ white
        # So scaled, its noise among normal units is that for one contrast, over √q.
        third = skew @ skew * 3 / (q * (q + 2)) / np.sqrt(q)
        of_rows = None
        if self.roots is not None:  # as in the HTZ test (Pustejovsky and Tipton, 2018)
            rows = np.linalg.qr(self.roots @ contrasts.T).Q
            spread = sum((self._in_clusters(rows * column[:, None]) ** 2).sum() for column in rows.T)
            of_rows = (spread + (self._in_clusters(np.vecdot(rows, rows)) ** 2).sum()) / (q * (q + 1))
        return float(blended_df(third, self.copies @ squares**2, self.copies.sum(), q, of_rows))


def _pairs(values: Array) -> Array:
    return (values[:, :, None] * values[:, None]).reshape(len(values), -1)


def _in_batches(rows: Array) -> list[Array]:
    return np.array_split(rows, 1 + len(rows) * rows.shape[1] ** 2 // _BATCH)


def _quartic(rows: Array, tensor: Array) -> Array:
    """(c ⊗ c)ᵀT(c ⊗ c) for each row c."""
    return np.concatenate([np.vecdot(pairs @ tensor, pairs) for pairs in map(_pairs, _in_batches(rows))])


def _sums_by_tensors(effects: Array, copies: Array, rows: Array) -> Array:
    """`power_sums` of effects @ rows.T for whitened effects, in time linear in both: for many predictions."""
    k = effects.shape[1]
    third, fourth = np.zeros((k * k, k)), np.zeros((k * k, k * k))
    for part in _in_batches(np.column_stack([effects, copies])):
        pairs = _pairs(part[:, :k])
        counted = pairs.T * part[:, k]
        third, fourth = third + counted @ part[:, :k], fourth + counted @ pairs
    cubes = np.concatenate([np.vecdot(_pairs(part) @ third, part) for part in _in_batches(rows)])
    return np.array([np.vecdot(rows, rows), cubes, _quartic(rows, fourth)])
