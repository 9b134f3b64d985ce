"""Working scales, on which an estimate's limits and test are found before they are mapped back.

An estimate on a working scale is `low + (high - low) * h(u)`, where h is an inverse link and u, the
working value, is what is taken to be normal. An odds ratio has h = exp, low = 0 and high = 1; a
percentage change, `100 * (exp(u) - 1)`, has low = -100 and high = 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array

# Pickles hold positions in this tuple, so a new link goes at its end.
LINKS = ("identity", "log", "logit", "probit", "cloglog", "cauchit", "sqrt", "inverse", "inverse_squared")
IDENTITY, LOG, LOGIT, PROBIT, CLOGLOG = range(5)


class Link(NamedTuple):
    link: Callable[[Array], Array]  # not finite outside the range of h
    inverse: Callable[[Array], Array]  # h
    complement: Callable[[Array], Array]  # 1 − h, with all its digits where h is near 1
    derivative: Callable[[Array], Array]  # of h


def _power(exponent: float) -> Link:
    """h(u) = u to a power, for positive u. A limit past zero stops there."""

    def inverse(u: Array) -> Array:
        return np.maximum(u, 0) ** exponent

    return Link(
        lambda mu: np.where(mu < 0, np.nan, mu) ** (1 / exponent),
        inverse,
        lambda u: 1 - inverse(u),
        lambda u: exponent * u ** (exponent - 1),
    )


@cache
def _functions() -> tuple[Link, ...]:
    """Those of `LINKS`, in its order."""
    from scipy.special import expit, logit, ndtr, ndtri

    return (
        Link(lambda mu: mu, lambda u: u, lambda u: 1 - u, np.ones_like),
        Link(np.log, np.exp, lambda u: -np.expm1(u), np.exp),
        Link(logit, expit, lambda u: expit(-u), lambda u: expit(u) * expit(-u)),
        Link(ndtri, ndtr, lambda u: ndtr(-u), lambda u: np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi)),
        Link(
            lambda mu: np.log(-np.log1p(-mu)),
            lambda u: -np.expm1(-np.exp(u)),
            lambda u: np.exp(-np.exp(u)),
            lambda u: np.exp(u - np.exp(u)),
        ),
        Link(
            lambda mu: np.where((mu > 0) & (mu < 1), np.tan(np.pi * (mu - 0.5)), np.nan),
            lambda u: np.arctan2(1, -u) / np.pi,
            lambda u: np.arctan2(1, u) / np.pi,
            lambda u: 1 / (np.pi * (1 + u**2)),
        ),
        *map(_power, (2, -1, -0.5)),
    )


@dataclass(frozen=True, eq=False)
class Scale:
    """The working scale of each of m estimates. Every field has shape (m,)."""

    link: Array  # positions in LINKS
    inner: Array  # u
    low: Array  # the estimate where h is 0
    high: Array  # and where h is 1

    @classmethod
    def of(cls, link: str, inner: Array, low: Any = 0.0, high: Any = 1.0) -> Scale:
        """One link for all, from the working values."""
        if link == "inverse":  # its two branches are mirror images
            inner, high = abs(inner), np.where(inner < 0, 2 * low - high, high)
        return cls(*(np.broadcast_to(field, inner.shape) for field in (LINKS.index(link), inner, low, high)))

    @classmethod
    def around(cls, link: str, values: Array, low: Any = 0.0, high: Any = 1.0) -> Scale:
        """One link for all, from the estimates. Those outside its range have no finite working value."""
        scale = cls.of(link, values, low, high)
        return replace(scale, inner=scale.working(values))

    @classmethod
    def joined(cls, *scales: Scale) -> Scale:
        return cls(*map(np.concatenate, zip(*(scale.plain() for scale in scales), strict=True)))

    def plain(self) -> tuple[Array, Array, Array, Array]:
        return self.link, self.inner, self.low, self.high

    def __getitem__(self, places: Any) -> Scale:
        return Scale(*(field[places] for field in self.plain()))

    def where(self, chosen: Array, other: Scale) -> Scale:
        """This scale for the chosen estimates, and the other for the rest."""
        return Scale(*(np.where(chosen, *pair) for pair in zip(self.plain(), other.plain(), strict=True)))

    def times(self, factor: Array) -> Scale:
        """The scale of a multiple of each estimate."""
        plain = Scale.of("identity", factor * self.inner)
        return plain.where(self.is_identity, replace(self, low=factor * self.low, high=factor * self.high))

    @property
    def is_identity(self) -> Array:
        return np.asarray(self.link == IDENTITY)

    def _apply(self, function: str, values: Array) -> Array:
        result = np.empty(len(self.link))
        with np.errstate(all="ignore"):
            for link in np.flatnonzero(np.bincount(self.link)):
                chosen = self.link == link
                result[chosen] = getattr(_functions()[link], function)(values[chosen])
        return result

    def natural(self, inner: Array) -> Array:
        """The estimates that have these working values."""
        share, rest = self._apply("inverse", inner), self._apply("complement", inner)
        with np.errstate(all="ignore"):
            values = self.low * rest + self.high * share
            return np.where(np.isinf(share), (self.high - self.low) * share, values)

    def working(self, values: Any) -> Array:
        """The working values of these estimates; not finite for one that the estimate cannot take."""
        return self._apply("link", (values - self.low) / (self.high - self.low))

    @cached_property
    def slope(self) -> Array:
        """The derivative of each estimate in its working value."""
        return (self.high - self.low) * self._apply("derivative", self.inner)

    @cached_property
    def direction(self) -> Array:
        """The sign of `slope`, which is known even where that underflows."""
        return np.sign(self.high - self.low) * np.sign(self._apply("derivative", np.ones(len(self.link))))

    @cached_property
    def null(self) -> Array:
        """Zero if the estimate can take that value, and otherwise the image of a working value of zero."""
        return np.where(np.isfinite(self.working(0.0)), 0.0, self.natural(np.zeros(len(self.link))))

    @cached_property
    def from_null(self) -> Array:
        """How far each working value is from that of the null, signed as the estimate's own distance is."""
        zero = self.working(0.0)
        return self.direction * (self.inner - np.where(np.isfinite(zero), zero, 0.0))

    def limits(self, reach: Array) -> Array:
        """The (m, 2) limits that lie `reach` to each side of the working values."""
        reach = self.direction * reach
        return np.column_stack([self.natural(self.inner - reach), self.natural(self.inner + reach)])

    def names(self) -> list[str]:
        """The name of each estimate's scale. A logit between −c and c is Fisher's z, but for a factor."""
        centred = (self.link == LOGIT) & (self.low == -self.high)
        return np.where(centred, "atanh", np.array(LINKS)[self.link]).tolist()
