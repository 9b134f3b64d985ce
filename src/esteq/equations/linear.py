"""Regressions whose ψ is a design matrix times a residual."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtr

from esteq.equations.families import Family, NegativeBinomial, family_of
from esteq.equations.losses import LOSSES, bounded
from esteq.errors import InputError

HUBER = LOSSES["huber"].k


def ols(y: Any, X: Any, beta: Any) -> Any:
    r"""Least squares: $x (y - x^\top\beta)$.

    >>> import esteq
    >>> esteq.fit(ols, [1, 2, 4, 7], np.vander([0, 1, 2, 3], 2), init=[0, 0]).params.round(3)
    array([2. , 0.5])
    """
    return X * (y - X @ beta)[:, None]


def iv(y: Any, X: Any, Z: Any, beta: Any) -> Any:
    r"""Instrumental variables: $z (y - x^\top\beta)$. With more columns in Z than in X, use `gmm`."""
    return Z * (y - X @ beta)[:, None]


def glm(
    y: Any,
    X: Any,
    beta: Any,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    offset: Any = None,
    trials: Any = None,
    power: float | None = None,
    theta: float | None = None,
) -> Any:
    r"""A generalised linear model: $x\,(y - \mu)\,\mu'(\eta) / V(\mu)$, with η = Xβ + offset.

    With `trials`, y counts the successes. The other keywords are those of `esteq.glm`.

    >>> import esteq, functools
    >>> esteq.fit(functools.partial(glm, family="poisson"), [1, 2, 4, 7], np.ones((4, 1)), init=[0]).params
    array([1.2527...])
    """
    kind = family_of(family, link, power=power, theta=theta)
    if kind.lacks_theta:
        raise InputError("Give theta=, or use equations.negative_binomial to estimate it.")
    eta = X @ beta if offset is None else X @ beta + offset
    score = (
        kind.score(kind.checked(y), eta)
        if trials is None
        else trials * kind.score(kind.checked(y / trials), eta)
    )
    return X * score[:, None]


def negative_binomial(y: Any, X: Any, params: Any, *, link: str | None = None, offset: Any = None) -> Any:
    """The score of counts with variance μ + μ²/θ. `params` holds the coefficients, then θ."""
    kind = NegativeBinomial("negative_binomial", family_of("negative_binomial", link).link, theta=params[-1])
    eta, y = X @ params[:-1] if offset is None else X @ params[:-1] + offset, kind.checked(y)
    return X * kind.score(y, eta)[:, None], kind.theta_score(y, eta)


def huber_variance(k: float = HUBER) -> float:
    """The mean of min(u², k²) for a standard normal u."""
    return float(1 - 2 * k * np.exp(-k * k / 2) / np.sqrt(2 * np.pi) + 2 * (k * k - 1) * ndtr(-k))


def robust(
    y: Any,
    X: Any,
    params: Any,
    *,
    loss: str = "huber",
    k: float | None = None,
    scale: float | None = None,
    shrink: float = 1.0,
) -> Any:
    r"""Robust regression: $x\,\rho'(u)$, with $u = (y - x^\top\beta) / s$.

    `loss` and `k` are those of `esteq.robust`.
    Without a known `scale`, `params` holds the coefficients and then s, whose equation is Huber's
    proposal 2: $\min(u^2, 1.345^2)$ less `shrink` times its mean for normal errors.
    `esteq.robust` takes (n − p)/n for `shrink`.
    """
    if scale is not None:
        return X * bounded((y - X @ params) / scale, loss, k)[:, None]
    u = (y - X @ params[:-1]) / params[-1]
    return X * bounded(u, loss, k)[:, None], bounded(u) ** 2 - shrink * huber_variance()


def quantile(y: Any, X: Any, beta: Any, *, tau: float = 0.5) -> Any:
    r"""Quantile regression: $x\,(\tau - [y < x^\top\beta])$."""
    return X * (tau - (y < X @ beta))[:, None]
