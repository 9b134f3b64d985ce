"""The links and families of generalised linear models."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import digamma, expit, gammaln, log_ndtr, xlogy

from esteq._links import LINKS, Link
from esteq.cov.options import one_of
from esteq.errors import InputError, listing

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
_POSITIVE_LINKS = ("log", "identity", "sqrt", "inverse", "inverse_squared")
_BINARY_LINKS = ("logit", "probit", "cloglog", "cauchit")


@dataclass(frozen=True)
class Family:
    """A link and a variance for the outcome: μ to a `power`, unless a subclass says otherwise."""

    name: str
    link: Link
    power: float = 0.0
    quasi: bool = field(default=False, kw_only=True)  # it has a dispersion, although its likelihood has none
    vetted: bool = field(default=False, kw_only=True)  # a model has checked the outcome, so ψ need not

    @property
    def has_dispersion(self) -> bool:
        """Whether the variance is known only up to a factor."""
        return self.quasi or self.name not in ("binomial", "poisson", "negative_binomial")

    @property
    def lacks_theta(self) -> bool:
        """Whether it is a negative binomial whose θ is yet to be estimated."""
        return getattr(self, "theta", 1) is None

    @property
    def is_concave(self) -> bool:
        """Whether the quasi-likelihood is finite and concave for every η, so that any start will do."""
        return (
            self.link.name == "log" and 1 <= self.power <= 2 if self.power else self.link.name == "identity"
        )

    @property
    def rule(self) -> str:
        """`allows`, in words."""
        return "must be positive" if self.power >= 2 else "must be zero or more"

    def allows(self, y: Any) -> Any:
        """Which outcomes the family can have."""
        return y > 0 if self.power >= 2 else y >= (0 if self.power else -np.inf)

    def checked(self, y: Any) -> Any:
        """The outcome, with NaN where the family cannot have it."""
        return y if self.vetted or not self.power else np.where(self.allows(y), y, np.nan)

    def variance(self, mu: Any) -> Any:
        return mu**self.power

    def precision(self, mu: Any) -> Any:
        """1 / variance. NaN for a mean that is out of range, which keeps a solver inside it."""
        return np.exp(-self.power * np.log(mu)) if self.power else 1.0

    def score(self, y: Any, eta: Any) -> Any:
        """The derivative of the quasi-likelihood in η: (y − μ) μ′ / V(μ)."""
        if (self.link.name, self.power) in (("identity", 0), ("log", 1)):
            return y - self.link.inverse(eta)
        if self.link.name == "log":
            return (y - np.exp(eta)) * np.exp((1 - self.power) * eta)
        if (self.link.name, self.power) in (("inverse", 2), ("inverse_squared", 3)):
            return (np.exp(np.log(eta) / (1 - self.power)) - y) / (self.power - 1)  # NaN unless η > 0
        return self._any_score(y, eta)

    def _any_score(self, y: Any, eta: Any) -> Any:
        mu = self.link.inverse(eta)
        return (y - mu) * self.link.derivative(eta) * self.precision(mu)

    def deviance(self, y: Any, mu: Any) -> Any:
        """Each row's deviance: twice the integral of (y − t) / V(t) from μ to y."""
        if self.power == 0:
            return (y - mu) ** 2
        if self.power == 1:
            return 2 * (xlogy(y, y) - xlogy(y, mu) - (y - mu))
        if self.power == 2:
            return 2 * (np.log(mu / y) + y / mu - 1)
        a, b = 1 - self.power, 2 - self.power
        return 2 * (y**b / (a * b) - y * mu**a / a + mu**b / b)

    def loglik(self, y: Any, mu: Any, trials: Any = 1) -> Any:
        """Each row's log-likelihood, in a family without a dispersion."""
        return xlogy(y, mu) - mu - gammaln(y + 1)


@dataclass(frozen=True)
class Binomial(Family):
    """The outcome is a proportion, with variance μ(1 − μ)."""

    binary: bool = False  # every outcome is 0 or 1, which halves the work of a probit

    rule = "must be between 0 and 1"

    @property
    def is_concave(self) -> bool:
        return self.link.name in ("logit", "probit", "cloglog")

    def allows(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def variance(self, mu: Any) -> Any:
        return mu * (1 - mu)

    def precision(self, mu: Any) -> Any:
        return np.exp(-np.log(mu) - np.log1p(-mu))

    def score(self, y: Any, eta: Any) -> Any:
        """Written so that a probability that rounds to 0 or 1 does no harm."""
        if self.link.name == "logit":
            return y - expit(eta)
        if self.link.name == "probit":
            density = -0.5 * eta**2 - _LOG_ROOT_TWO_PI
            if self.binary:
                return (2 * y - 1) * np.exp(density - log_ndtr((2 * y - 1) * eta))
            return y * np.exp(density - log_ndtr(eta)) - (1 - y) * np.exp(density - log_ndtr(-eta))
        if self.link.name == "cloglog":
            hazard = np.exp(eta)
            return y * np.exp(eta - hazard) / -np.expm1(-hazard) - (1 - y) * hazard
        return self._any_score(y, eta)

    def deviance(self, y: Any, mu: Any) -> Any:
        return 2 * (xlogy(y, y) - xlogy(y, mu) + xlogy(1 - y, 1 - y) - xlogy(1 - y, 1 - mu))

    def loglik(self, y: Any, mu: Any, trials: Any = 1) -> Any:
        ways = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
        return ways + xlogy(y, mu) + xlogy(trials - y, 1 - mu)


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Counts with variance μ + μ²/θ. `theta` is None until it has been estimated."""

    power: float = 1.0
    theta: Any = None

    def variance(self, mu: Any) -> Any:
        return mu + mu**2 / self.theta

    def precision(self, mu: Any) -> Any:
        return super().precision(mu) / (1 + mu / self.theta)

    def score(self, y: Any, eta: Any) -> Any:
        poisson = Family("poisson", self.link, power=1.0)
        return poisson.score(y, eta) / (1 + self.link.inverse(eta) / self.theta)

    def theta_score(self, y: Any, eta: Any) -> Any:
        """The derivative of the log-likelihood in θ."""
        theta, mu = self.theta, self.link.inverse(eta)
        return digamma(y + theta) - digamma(theta) - np.log1p(mu / theta) + (mu - y) / (mu + theta)

    def deviance(self, y: Any, mu: Any) -> Any:
        return 2 * (xlogy(y, y) - xlogy(y, mu) - (y + self.theta) * np.log1p((y - mu) / (mu + self.theta)))

    def loglik(self, y: Any, mu: Any, trials: Any = 1) -> Any:
        theta = self.theta
        counting = gammaln(y + theta) - gammaln(theta) - gammaln(y + 1)
        return counting - theta * np.log1p(mu / theta) + xlogy(y, mu / (mu + theta))


# Each family's variance power and links. The first link is the default.
_FAMILIES: dict[str, tuple[float, tuple[str, ...]]] = {
    "gaussian": (0, ("identity", "log", "inverse", "sqrt", "logit", "probit")),
    "binomial": (1, (*_BINARY_LINKS, "log", "identity")),
    "poisson": (1, _POSITIVE_LINKS),
    "gamma": (2, ("inverse", "log", "identity", "sqrt", "inverse_squared")),
    "inverse_gaussian": (3, _POSITIVE_LINKS[::-1]),
    "tweedie": (np.nan, _POSITIVE_LINKS),
    "negative_binomial": (1, _POSITIVE_LINKS),
}
_QUASI = {"quasibinomial": "binomial", "quasipoisson": "poisson"}


def family_of(
    family: str | Family, link: str | None = None, *, power: float | None = None, theta: float | None = None
) -> Family:
    """A family by name, with its usual link unless another is named.

    >>> family_of("gamma", "log").score(3.0, 0.0).item()
    2.0
    """
    if isinstance(family, Family):
        return family
    if isinstance(family, str) and family in _BINARY_LINKS:
        raise InputError(f"{family!r} is a link, not a family. Write family='binomial', link={family!r}.")
    name = one_of(family, "family", (*_FAMILIES, *_QUASI))
    name, quasi = _QUASI.get(name, name), name in _QUASI
    exponent, links = _FAMILIES[name]
    link = links[0] if link is None else one_of(link, "link", LINKS)
    if link not in links:
        raise InputError(f"The {link} link does not suit the {name} family. Use one of {listing(links)}.")
    for option, value, owner in ("power", power, "tweedie"), ("theta", theta, "negative_binomial"):
        if value is not None and name != owner:
            raise InputError(f"{option}= belongs to family={owner!r}, not to {name!r}.")
    if name == "tweedie":
        if not (isinstance(power, Real) and 1 <= power < np.inf):
            raise InputError(f"The Tweedie family needs power=, of 1 or more, such as 1.5; got {power!r}.")
        return Family(name, LINKS[link], float(power))
    if name == "negative_binomial":
        if theta is not None and not (isinstance(theta, Real) and 0 < theta < np.inf):
            raise InputError(f"theta must be a positive number, or None to estimate it; got {theta!r}.")
        return NegativeBinomial(name, LINKS[link], theta=theta)
    return (Binomial if name == "binomial" else Family)(name, LINKS[link], exponent, quasi=quasi)
