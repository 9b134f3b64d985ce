"""Working scales, on which an estimate's limits and test are found before they are mapped back.

An estimate on a working scale is `low + (high - low) * h(u)`, where h is an inverse link and u, the
working value, is what is taken to be normal. An odds ratio has h = exp, low = 0 and high = 1; a
percentage change, `100 * (exp(u) - 1)`, has low = -100 and high = 0.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array

if TYPE_CHECKING:
    from collections.abc import Callable

    from esteq._links import Link

# Pickles hold positions in this tuple, so a new link goes at its end.
LINKS = ("identity", "log", "logit", "probit", "cloglog", "cauchit", "sqrt", "inverse", "inverse_squared")
IDENTITY, LOG, LOGIT, PROBIT, CLOGLOG = range(5)
_POWERS = ("sqrt", "inverse", "inverse_squared")  # whose u and h are both positive


def _working(link: Link, share: Array) -> Array:
    """u from h; not finite outside the range of h."""
    return link.link(np.where(share < 0, np.nan, share) if link.name in _POWERS else share)


def _share(link: Link, inner: Array) -> Array:
    """h. The limit of a power stops at zero."""
    return link.inverse(np.maximum(inner, 0) if link.name in _POWERS else inner)


def _rest(link: Link, inner: Array) -> Array:
    """1 − h."""
    return 1 - _share(link, inner) if link.complement is None else link.complement(inner)


def _derivative(link: Link, inner: Array) -> Array:
    return np.ones(inner.shape) if link.name == "identity" else link.derivative(inner)


@dataclass(frozen=True, eq=False)
class Scale:
    """The working scale of each of m estimates. Every field has shape (m,)."""

    link: Array  # positions in LINKS
    inner: Array  # u
    low: Array  # the estimate where h is 0
    high: Array  # and where h is 1
    origin: Array  # the u of no effect: zero, unless a function shifts what is inside its link

    @classmethod
    def of(cls, link: str, inner: Array, low: Any = 0.0, high: Any = 1.0) -> Scale:
        """One link for all, from the working values."""
        if link == "inverse":  # its two branches are mirror images
            inner, high = abs(inner), np.where(inner < 0, 2 * low - high, high)
        zeros = np.zeros(len(inner))
        return cls(np.full(len(inner), LINKS.index(link)), inner, zeros + low, zeros + high, zeros)

    @classmethod
    def around(cls, link: str, values: Array, low: Any = 0.0, high: Any = 1.0) -> Scale:
        """One link for all, from the estimates. Those outside its range have no finite working value."""
        return cls.of(link, values, low, high).at(values)

    @classmethod
    def joined(cls, *scales: Scale) -> Scale:
        return cls(*map(np.concatenate, zip(*(scale.plain() for scale in scales), strict=True)))

    def plain(self) -> tuple[Array, ...]:
        return self.link, self.inner, self.low, self.high, self.origin

    def __getitem__(self, places: Any) -> Scale:
        return Scale(*(field[places] for field in self.plain()))

    def where(self, chosen: Array, other: Scale) -> Scale:
        """This scale for the chosen estimates, and the other for the rest."""
        if chosen.all():
            return self
        return Scale(*(np.where(chosen, *pair) for pair in zip(self.plain(), other.plain(), strict=True)))

    def times(self, factor: Array) -> Scale:
        """The scale of a multiple of each estimate."""
        plain = Scale.of("identity", factor * self.inner)
        return plain.where(self.is_identity, replace(self, low=factor * self.low, high=factor * self.high))

    @property
    def is_identity(self) -> Array:
        return np.asarray(self.link == IDENTITY)

    @cached_property
    def _links(self) -> list[tuple[Link, Any]]:
        """Each link in use, and the estimates that have it."""
        from esteq._links import LINKS as FUNCTIONS  # which imports SciPy's special functions

        used = np.bincount(self.link).nonzero()[0]
        return [(FUNCTIONS[LINKS[k]], slice(None) if len(used) == 1 else self.link == k) for k in used]

    @np.errstate(all="ignore")
    def _apply(self, function: Callable[[Link, Array], Array], values: Array) -> Array:
        result = np.empty(values.shape)
        for link, chosen in self._links:
            result[..., chosen] = function(link, values[..., chosen])
        return result

    @np.errstate(all="ignore")
    def natural(self, inner: Array) -> Array:
        """The estimates that have these working values, which may have further axes before the last."""
        share, rest = self._apply(_share, inner), self._apply(_rest, inner)
        return np.where(np.isinf(share), (self.high - self.low) * share, self.low * rest + self.high * share)

    def working(self, values: Any) -> Array:
        """The working values of these estimates; not finite for one that the estimate cannot take."""
        return self._apply(_working, (values - self.low) / (self.high - self.low))

    def at(self, values: Array) -> Scale:
        """The same scale, for other estimates."""
        return replace(self, inner=self.working(values))

    @cached_property
    def slope(self) -> Array:
        """The derivative of each estimate in its working value."""
        return (self.high - self.low) * self._apply(_derivative, self.inner)

    @cached_property
    def direction(self) -> Array:
        """The sign of `slope`, which is known even where that underflows."""
        return np.sign((self.high - self.low) * self._apply(_derivative, np.ones(len(self.link))))

    @cached_property
    def _working_null(self) -> tuple[Array, Array]:
        """Whether each estimate can be zero, and the working value of its null."""
        zero = self.working(0.0)
        can_be_zero = np.isfinite(zero)
        return can_be_zero, np.where(can_be_zero, zero, self.origin)

    @cached_property
    def null(self) -> Array:
        """Zero if the estimate can take that value, and otherwise the image of `origin`."""
        can_be_zero, inner = self._working_null
        return np.zeros(len(inner)) if can_be_zero.all() else np.where(can_be_zero, 0.0, self.natural(inner))

    @cached_property
    def from_null(self) -> Array:
        """How far each working value is from that of the null, signed as the estimate's own distance is."""
        return self.direction * (self.inner - self._working_null[1])

    def limits(self, reach: Array) -> Array:
        """The (m, 2) limits that lie `reach` to each side of the working values."""
        return self.natural(self.inner + np.outer([-1, 1], self.direction * reach)).T

    def names(self) -> list[str]:
        """The name of each estimate's scale. A logit between −c and c is Fisher's z, but for a factor."""
        centred = (self.link == LOGIT) & (self.low == -self.high)
        return np.where(centred, "atanh", np.array(LINKS)[self.link]).tolist()
