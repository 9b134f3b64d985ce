"""The equations of other libraries' models that esteq has no entry point for."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import digamma

from esteq._types import Array
from esteq.equations import linear, outcomes


def negative_binomial(y: Any, X: Any, offset: Any, params: Any, *, power: float) -> Any:
    """The score of counts with variance μ + αμᵖ. `params` holds the coefficients, then α."""
    mu, alpha = np.exp(X @ params[:-1] + offset), params[-1]
    size = mu ** (2 - power) / alpha
    by_log_mean = size * (y - mu) / (size + mu)
    by_log_size = size * (digamma(y + size) - digamma(size) - np.log1p(mu / size)) - by_log_mean
    return X * (by_log_mean + (2 - power) * by_log_size)[:, None], -by_log_size / alpha


def multinomial(y: Any, X: Any, offset: Any, params: Any) -> Any:
    """The multinomial logit's score. `params` holds the coefficients of each category in turn."""
    return outcomes.multinomial(y, X, params.reshape(-1, X.shape[1]))


def penalised(y: Any, X: Any, offset: Any, params: Any, *, shares: Array, **family: Any) -> Any:
    """A generalised linear model's score, less each row's share of a ridge penalty's gradient."""
    return linear.glm(y, X, params, **family) - shares * params


SCORES: dict[str, Any] = {score.__name__: score for score in (negative_binomial, multinomial, penalised)}
# Linear equations in made-up rows or instruments, of which a prediction or a first stage would mean nothing.
SCORES["linear"] = linear.iv
