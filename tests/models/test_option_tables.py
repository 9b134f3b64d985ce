"""Every combination in the manual's tables for `robust`, `gee` and `ate`, against the textbook's formulas."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from statsmodels.tools.numdiff import approx_fprime

import esteq

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")

rng, N = np.random.default_rng(0), 240
x, shared = rng.uniform(-1, 1, N), rng.gamma(9, 1 / 9, N // 4).repeat(4)
D = pd.DataFrame({"x": x, "id": np.arange(N) // 4, "t": np.arange(N) % 4, "a": rng.binomial(1, 0.5 + x / 5)})
D["heavy"], D["event"] = x + rng.standard_t(3, N), rng.binomial(1, np.minimum((0.35 + x / 10) * shared, 1))
D["amount"], D["count"] = rng.gamma(9, (0.4 + x / 10) * shared / 9), rng.poisson((4 + x) * shared)
X = np.column_stack([np.ones(N), x])

norms = sm.robust.norms
BOUNDED = {  # ρ′, in units of k
    "huber": norms.HuberT(1).psi,
    "bisquare": norms.TukeyBiweight(1).psi,
    "andrews": lambda u: np.sin(u) * (abs(u) < np.pi),
    "hampel": norms.Hampel(1 / 4, 1 / 2, 1).psi,
    "cauchy": lambda u: u / (1 + u**2),
    "fair": lambda u: u / (1 + abs(u)),
    "ullah": lambda u: u / (1 + u**4) ** 2,
    "welsch": lambda u: u * np.exp(-(u**2) / 2),
}


def sandwich(psi, at):
    """The errors, once `at` is seen to be a root."""
    influence = psi(at) @ np.linalg.inv(approx_fprime(at, lambda t: psi(t).sum(axis=0), centered=True)).T
    assert_allclose(influence.sum(axis=0), 0, atol=1e-7)
    return np.sqrt((influence**2).sum(axis=0))


@pytest.mark.parametrize(("loss", "scale"), list(product(BOUNDED, ["joint", "mad", 1.2])))
def test_robust(loss, scale):
    fit, y = esteq.robust("heavy ~ x", D, loss=loss, k=3, scale=scale), D.heavy.to_numpy()
    proposal_2 = sm.robust.HuberScale(d=1.345, tol=1e-12, maxiter=500)(N - 2, N, fit.residuals)
    expected = {"joint": proposal_2, "mad": np.median(abs(fit.residuals)) / 0.6745}.get(scale, scale)
    assert_allclose(fit.scale, expected, 1e-7)

    def psi(t):
        u = (y - X @ t[:2]) / (t[2] if scale == "joint" else expected)
        rows, squares = X * BOUNDED[loss](u / 3)[:, None], np.minimum(u**2, 1.345**2)
        if scale != "joint":
            return rows
        return np.column_stack([rows, squares - np.minimum((fit.residuals / expected) ** 2, 1.345**2).mean()])

    assert_allclose(fit.se, sandwich(psi, fit.params), 1e-5)


links = sm.families.links
LINKS = {
    "identity": links.Identity, "log": links.Log, "inverse": links.InversePower, "sqrt": links.Sqrt,
    "inverse_squared": links.InverseSquared, "logit": links.Logit, "probit": links.Probit,
    "cloglog": links.CLogLog, "cauchit": links.Cauchy,
}  # fmt: skip
POSITIVE = "log identity sqrt inverse inverse_squared"
FAMILIES = {  # the outcome, the variance, the links and any further keyword
    "gaussian": ("amount", np.ones_like, "identity log inverse sqrt logit probit", {}),
    "binomial": ("event", lambda mu: mu * (1 - mu), "logit probit cloglog cauchit log identity", {}),
    "poisson": ("count", lambda mu: mu, POSITIVE, {}),
    "gamma": ("amount", np.square, POSITIVE, {}),
    "inverse_gaussian": ("amount", lambda mu: mu**3, POSITIVE, {}),
    "tweedie": ("count", lambda mu: mu**1.5, POSITIVE, {"power": 1.5}),
    "negative_binomial": ("count", lambda mu: mu + mu**2 / 9, POSITIVE, {"theta": 9}),
}
PAIRS = [(family, link) for family in FAMILIES for link in FAMILIES[family][2].split()]


@pytest.mark.parametrize("correlation", ["independence", "exchangeable", "ar1"])
@pytest.mark.parametrize(("family", "link"), PAIRS)
def test_gee(family, link, correlation):
    outcome, variance, _, options = FAMILIES[family]
    options = {"family": family, "link": link, "correlation": correlation, **options}
    fit, link = esteq.gee(f"{outcome} ~ x", D, cluster="id", time="t", cov="CR0", **options), LINKS[link]()
    lags, mu = abs(np.arange(4)[:, None] - np.arange(4)), link.inverse(X @ fit.params)
    within, sd = fit.alpha ** (lags if correlation == "ar1" else lags > 0), np.sqrt(variance(mu))
    slopes = X * link.inverse_deriv(X @ fit.params)[:, None]
    solved = block_diag(*[np.linalg.inv(within)] * (N // 4)) / np.outer(sd, sd) @ slopes
    scores = (solved * (D[outcome].to_numpy() - mu)[:, None]).reshape(-1, 4, 2).sum(axis=1)
    influence = scores @ np.linalg.inv(solved.T @ slopes)
    assert_allclose(influence.sum(axis=0) / fit.se, 0, atol=1e-6)
    assert_allclose(fit.se, np.sqrt((influence**2).sum(axis=0)), 1e-6)


@pytest.mark.parametrize("method", ["gformula", "aipw"])
@pytest.mark.parametrize(("family", "link"), [pair for pair in PAIRS if not FAMILIES[pair[0]][3]])
def test_the_outcome_model_of_ate(family, link, method):
    outcome, variance, *_ = FAMILIES[family]
    fit = esteq.ate(f"{outcome} ~ x + a", D, treatment="a", family=family, link=link, method=method)
    y, a, link = D[outcome].to_numpy(), D.a.to_numpy(), LINKS[link]()

    def psi(t):
        eta = X @ t[-3:-1] + np.array([a, a * 0 + 1, a * 0]) * t[-1]
        own, *arms = link.inverse(eta)
        scores = np.column_stack([X, a]) * ((y - own) * link.inverse_deriv(eta[0]) / variance(own))[:, None]
        if method == "aipw":
            e = links.Logit().inverse(X @ t[3:5])
            arms = arms + np.array([a / e, (1 - a) / (1 - e)]) * (y - own)
            scores = np.column_stack([X * (a - e)[:, None], scores])
        return np.column_stack([arms[0] - arms[1] - t[0], arms[0] - t[1], arms[1] - t[2], scores])

    assert_allclose(fit.se, sandwich(psi, fit.params), 1e-5)
