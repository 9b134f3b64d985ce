"""Effects of a treatment, with the nuisance models stacked so that the errors allow for them.

Throughout, `a` is a 0/1 treatment, W is the design of the propensity model logit π = Wα, and `theta`
is a dict with the keys that the function returns. "treated" and "control" are the mean outcomes had
everyone, or no one, been treated.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

from esteq._types import Array
from esteq.equations._domain import zero_or_one
from esteq.equations.families import Family, family_of
from esteq.equations.linear import glm
from esteq.errors import InputError, unknown

Blocks = Mapping[str, Array]
Bounds = tuple[float, float]


def inverse_weights(a: Array, pi: Array, clip: Bounds | None = None) -> tuple[Array, Array]:
    """a/π and (1 − a)/(1 − π), with π held inside `clip`."""
    if clip is not None:
        if np.shape(clip) != (2,) or not 0 <= clip[0] < clip[1] <= 1:
            raise InputError(f"clip must be two probabilities in order, such as (0.01, 0.99); got {clip!r}.")
        pi = np.clip(pi, *clip)
    a = zero_or_one(a)
    weight = 1 / np.where(a == 1, pi, 1 - pi)
    return a * weight, (1 - a) * weight


def balance(a: Array, W: Array, alpha: Array, *, target: str = "all") -> Array:
    """The covariate-balancing propensity score: ψ = W·(a/π − (1 − a)/(1 − π)).

    The weighted arms have equal means of W. With `target` "treated" or "control", ψ is multiplied by π or
    1 − π, so that the other arm is weighted to match that one.
    """
    pi = expit(W @ alpha)
    shares = {"all": 1.0, "treated": pi, "control": 1 - pi}
    if target not in shares:
        raise unknown("target", target, shares)
    treated, control = inverse_weights(a, pi)
    return W * ((treated - control) * shares[target])[:, None]


def ipw(
    y: Array,
    a: Array,
    W: Array,
    theta: Blocks,
    *,
    normalize: bool = True,
    balanced: bool = False,
    clip: Bounds | None = None,
) -> Blocks:
    """Inverse probability weighting: ψ₁ = (y − μ₁)·a/π, and likewise for the controls.

    Parameters
    ----------
    theta : dict
        ``"treated"``, ``"control"`` and ``"propensity"``.
    normalize : bool
        True for Hájek's weighted means; False for Horvitz and Thompson's ψ₁ = y·a/π − μ₁.
    balanced : bool
        Fit the propensity by `balance` instead of by maximum likelihood.
    clip : (float, float), optional
        Bounds for π in the weights.

    Examples
    --------
    >>> import esteq
    >>> init = {"treated": 0, "control": 0, "propensity": [0]}
    >>> fit = esteq.fit(ipw, [1, 2, 4, 7], [0, 0, 1, 1], np.ones((4, 1)), init=init)
    >>> fit.transform(lambda theta: theta["treated"] - theta["control"]).params.round(6)
    array([4.])
    """
    alpha = theta["propensity"]
    pi = expit(W @ alpha)
    weights = dict(zip(("treated", "control"), inverse_weights(a, pi, clip), strict=True))
    means = {arm: w * (y - theta[arm]) if normalize else w * y - theta[arm] for arm, w in weights.items()}
    return {**means, "propensity": balance(a, W, alpha) if balanced else W * (a - pi)[:, None]}


def gformula(
    y: Array,
    X: Array,
    X1: Array,
    X0: Array,
    theta: Blocks,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
) -> Blocks:
    """Standardisation: the mean predictions of a `glm` of y on X, at the designs X1 and X0 of two policies.

    `theta` has ``"treated"``, ``"control"`` and ``"outcome"``.
    """
    family, beta = family_of(family, link), theta["outcome"]
    return {
        "treated": family.link.inverse(X1 @ beta) - theta["treated"],
        "control": family.link.inverse(X0 @ beta) - theta["control"],
        "outcome": glm(y, X, beta, family=family),
    }


def aipw(
    y: Array,
    a: Array,
    W: Array,
    X: Array,
    X1: Array,
    X0: Array,
    theta: Blocks,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    clip: Bounds | None = None,
) -> Blocks:
    """Augmented weighting, which needs only one of its two models: ψ₁ = m₁ + (y − m₁)·a/π − μ₁.

    `theta` has ``"treated"``, ``"control"``, ``"propensity"`` and ``"outcome"``. The other arguments are
    those of `ipw` and `gformula`.
    """
    family, beta, pi = family_of(family, link), theta["outcome"], expit(W @ theta["propensity"])
    m1, m0 = family.link.inverse(X1 @ beta), family.link.inverse(X0 @ beta)
    treated, control = inverse_weights(a, pi, clip)
    return {
        "treated": m1 + treated * (y - m1) - theta["treated"],
        "control": m0 + control * (y - m0) - theta["control"],
        "propensity": W * (a - pi)[:, None],
        "outcome": glm(y, X, beta, family=family),
    }


def msm(
    y: Array,
    a: Array,
    W: Array,
    V: Array,
    theta: Blocks,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    clip: Bounds | None = None,
) -> Blocks:
    """A marginal structural model: a `glm` of y on V, which includes `a`, under inverse probability weights.

    `theta` has ``"effect"``, for the columns of V, and ``"propensity"``.
    """
    pi = expit(W @ theta["propensity"])
    treated, control = inverse_weights(a, pi, clip)
    family = family_of(family, link)
    if family.lacks_theta:
        raise InputError(
            "A marginal structural model does not estimate theta. For counts, use family='poisson'."
        )
    score = family.score(family.checked(y), V @ theta["effect"])
    return {"effect": V * ((treated + control) * score)[:, None], "propensity": W * (a - pi)[:, None]}


def snmm(
    y: Array,
    a: Array,
    z: Array,
    W: Array,
    V: Array,
    theta: Blocks,
    *,
    link: str = "identity",
    family: str | Family = "binomial",
) -> Blocks:
    """G-estimation of a structural nested mean model: ψ = V·(z − E[z | W])·h.

    h is the outcome with the effect taken out: y − a·Vβ, or y·exp(−a·Vβ) with the log link.

    Parameters
    ----------
    a, z : ndarray of shape (n,)
        The treatment, which need not be 0/1, and an instrument for it. Where W holds all the
        confounders, pass the treatment as its own instrument.
    V : ndarray of shape (n, k)
        The effect's modifiers. Ones make it constant.
    theta : dict
        ``"effect"`` for β, and ``"propensity"`` for the `glm` of z on W. With ``"outcome"`` too, h is
        replaced by its residual on W, which is more precise and needs only one of the two models.
    link : {"identity", "log"}
    family : str
        Of the `glm` of z: "gaussian" for a continuous one.
    """
    if link not in ("identity", "log"):
        raise unknown("link", link, ("identity", "log"))
    family, alpha, effect = family_of(family), theta["propensity"], a * (V @ theta["effect"])
    h = y - effect if link == "identity" else y * np.exp(-effect)
    blocks = {"propensity": glm(z, W, alpha, family=family)}
    if "outcome" in theta:
        h = h - (W @ theta["outcome"] if link == "identity" else np.exp(W @ theta["outcome"]))
        blocks["outcome"] = W * h[:, None]
    surprise = np.where(family.allows(z), z, np.nan) - family.link.inverse(W @ alpha)
    return {"effect": V * (surprise * h)[:, None], **blocks}
