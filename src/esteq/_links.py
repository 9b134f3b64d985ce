"""The links of generalised linear models, which are also the working scales of estimates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

Function = Callable[[Any], Any]
_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


@dataclass(frozen=True)
class Link:
    """η = `link`(μ) and μ = `inverse`(η), with dμ/dη = `derivative`(η). A ψ may use the last two."""

    name: str
    link: Function
    inverse: Function
    derivative: Function
    complement: Function | None = None  # 1 − μ from η, where subtracting would lose the digits of a μ near 1


LINKS = {
    link.name: link
    for link in (
        Link("identity", lambda mu: mu, lambda eta: eta, lambda eta: 1 + 0 * eta),
        Link("log", np.log, np.exp, np.exp, lambda eta: -np.expm1(eta)),
        Link("logit", logit, expit, lambda eta: expit(eta) * expit(-eta), lambda eta: expit(-eta)),
        Link(
            "probit",
            ndtri,
            ndtr,
            lambda eta: np.exp(-0.5 * eta**2 - _LOG_ROOT_TWO_PI),
            lambda eta: ndtr(-eta),
        ),
        Link(
            "cloglog",
            lambda mu: np.log(-np.log1p(-mu)),
            lambda eta: -np.expm1(-np.exp(eta)),
            lambda eta: np.exp(eta - np.exp(eta)),
            lambda eta: np.exp(-np.exp(eta)),
        ),
        Link(
            "cauchit",
            lambda mu: np.where((mu > 0) & (mu < 1), np.tan(np.pi * (mu - 0.5)), np.nan),
            lambda eta: 0.5 + np.arctan(eta) / np.pi,
            lambda eta: 1 / (np.pi * (1 + eta**2)),
        ),
        Link("sqrt", np.sqrt, lambda eta: np.sqrt(eta) ** 4, lambda eta: 2 * eta),
        Link("inverse", lambda mu: 1 / mu, lambda eta: 1 / eta, lambda eta: -1 / eta**2),
        Link("inverse_squared", lambda mu: mu**-2.0, lambda eta: eta**-0.5, lambda eta: -0.5 * eta**-1.5),
    )
}
