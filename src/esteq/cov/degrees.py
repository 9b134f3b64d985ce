"""Degrees of freedom from the units' own effects on a contrast, with no working model.

Let u be the effects of G units, scaled so that Σu² = 1. Two published arguments each give a ν:

- Satterthwaite (1946) matches the variance of Σu² to a χ²'s: 1/ν = (Σu⁴ − 1/G)/2. It sees units of unequal
  importance, but not that the error of a skewed estimate is small just when the estimate is far off.
- The Edgeworth expansion of a studentised mean (Hall, 1992) sees that. At 95% its two-sided coverage is
  about that of t with 1/ν = 1/(G − 1) + (Σu³)².

We blend the two. The blend is no theorem: its two constants were chosen by simulation.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from esteq._types import Array

# Satterthwaite's share of the blend. With more, unequal units are counted twice, as they also show as skew.
_KURTOSIS_SHARE = 1 / 3
# Among this many units a squared skewness is half noise, and counts for half.
_SKEWNESS_UNITS = 10
_BATCH = 2**20  # numbers held at once


def blended_df(third: Array, fourth: Array, count: float, contrasts: int = 1) -> Array:
    """ν from (Σu³)² and Σu⁴, or their likes for several contrasts. It lies from contrasts + 1 to G − 1."""
    q, least = contrasts, 1 / max(count - 1, 1)
    kurtosis = (fourth - q / count) / (q * (q + 1))
    skewness = count / (count + _SKEWNESS_UNITS) * third
    inverse = _KURTOSIS_SHARE * kurtosis + (1 - _KURTOSIS_SHARE) * least + skewness
    return 1 / np.maximum(np.minimum(inverse, 1 / (q + 1)), least)


def power_sums(effects: Array, copies: Array | None) -> Array:
    """Σu², Σu³ and Σu⁴ down each column, as three rows."""
    squares = effects * effects
    counted = squares if copies is None else squares * copies[:, None]
    return np.array([counted.sum(axis=0), *(np.einsum("ij,ij->j", counted, x) for x in (effects, squares))])


def df_from_sums(sums: Array, count: float) -> Array:
    """ν for each column of `power_sums`."""
    second = np.where(sums[0] > 0, sums[0], np.inf)
    return blended_df((sums[1] / second) ** 2 / second, sums[2] / second / second, count)


@dataclass(frozen=True, eq=False)
class Degrees:
    """Its fields are plain arrays, because results store them."""

    effects: Array  # (units, k): how far each moves the estimates
    copies: Array  # how many independent units each stands for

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
        return df_from_sums(sums, self.copies.sum())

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
        return float(blended_df(third, self.copies @ squares**2, self.copies.sum(), q))


def _sums_by_tensors(effects: Array, copies: Array, rows: Array) -> Array:
    """`power_sums` of effects @ rows.T for whitened effects, in time linear in both: for many predictions."""

    def pairs(values: Array) -> Array:
        return (values[:, :, None] * values[:, None]).reshape(len(values), -1)

    k = effects.shape[1]
    step, third, fourth = max(1, _BATCH // k**2), np.zeros((k * k, k)), np.zeros((k * k, k * k))
    for at in range(0, len(effects), step):
        part = effects[at : at + step]
        counted = (products := pairs(part)).T * copies[at : at + step]
        third, fourth = third + counted @ part, fourth + counted @ products
    sums = []
    for at in range(0, len(rows), step):
        products = pairs(part := rows[at : at + step])
        sums.append(
            [np.vecdot(part, part), np.vecdot(products @ third, part), np.vecdot(products @ fourth, products)]
        )
    return np.hstack(sums)
