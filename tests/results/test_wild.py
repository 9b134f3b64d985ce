"""The wild bootstrap test, against pyfixest and bootstraps that fit again."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq.errors import CovarianceError, InputError


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(10), np.arange(10) * 3 + 4)
    x, w, e = rng.normal(size=(3, len(g))) + rng.normal(size=(3, 10))[:, g]
    return pd.DataFrame({"g": g, "year": np.arange(len(g)) % 4, "x": x, "w": w, "y": 0.2 * x + w + e})


def refitted(y, X, g, rows, value, values=(-1, 1), weights=1.0):
    """The t or F of least squares on every pattern of weights, and the observed one."""
    y, X = y * weights**0.5, X * np.reshape(weights**0.5, (-1, 1))
    inverse = np.linalg.inv(X.T @ X)

    def statistic(y):
        beta = inverse @ X.T @ y
        shares = np.eye(g.max() + 1)[g].T @ (X * (y - X @ beta)[:, None]) @ inverse @ rows.T
        gaps = rows @ beta - value
        return (
            gaps[0] / np.linalg.norm(shares)
            if len(rows) == 1
            else gaps @ np.linalg.solve(shares.T @ shares, gaps)
        )

    beta = inverse @ X.T @ y
    fitted = X @ (beta - inverse @ rows.T @ np.linalg.solve(rows @ inverse @ rows.T, rows @ beta - value))
    patterns = itertools.product(values, repeat=g.max() + 1)
    return np.array([statistic(fitted + np.array(v)[g] * (y - fitted)) for v in patterns]), statistic(y)


def share(draws, observed):
    return np.mean(draws >= observed - 1e-9)


# pyfixest 0.60: feols(formula, data, vcov={"CRV1": "g"}).wildboottest(param="x", reps=9999), and p times 1024.
# It leaves to rounding whether the two patterns of equal signs, which give the observed t, count.
PYFIXEST = [
    ("y ~ x + w", 2.18931726, 52),
    ("y ~ x + w + C(g)", 2.1977967, 96),
    ("y ~ x + w + C(year)", 2.18791842, 46),
]


@pytest.mark.parametrize(("formula", "t", "count"), PYFIXEST)
def test_it_agrees_with_pyfixest(data, formula, t, count):
    test = esteq.ols(formula, data.sample(frac=1, random_state=0), cluster="g", cov="CR1S").wild_test("x")
    assert_allclose(test.statistic, t, 1e-7)
    assert test.pvalue * 1024 in (count, count + 2)


@pytest.mark.parametrize("weighted", [False, True])
def test_it_is_the_bootstrap_that_fits_again(data, weighted):
    weights = 1.0 + data.year.to_numpy() * weighted
    fit = esteq.ols("y ~ x + w", data, cluster="g", weights=weights if weighted else None)
    arrays = data.y.to_numpy(), np.column_stack([np.ones(len(data)), data.x, data.w]), data.g.to_numpy()
    draws, observed = refitted(*arrays, np.array([[0, 1, 0]]), 0.1, weights=weights)
    assert fit.wild_test("x", 0.1).pvalue == share(abs(draws), abs(observed))
    assert fit.wild_test("x", 0.1, alternative="greater").pvalue == share(draws, observed)
    assert fit.wild_test("x", 0.1, alternative="less").pvalue == share(-draws, -observed)
    assert fit.wild_test(lambda b: np.exp(-b[1]), np.exp(-0.1), alternative="less").pvalue == share(
        draws, observed
    )
    draws, observed = refitted(*arrays, np.array([[0, 1, -0.5]]), 0, weights=weights)
    assert fit.wild_test("x = w / 2").pvalue == share(abs(draws), abs(observed))
    assert fit.wild_test("x / w", 0.5, alternative="less").pvalue == share(-draws, -observed)
    draws, observed = refitted(*arrays, np.eye(3)[1:], [0.1, 1], weights=weights)
    joint = fit.wild_test(["x", "w"], [0.1, 1])
    assert joint.pvalue == share(draws, observed)
    assert_allclose(joint.statistic, fit.wald(["x", "w"], [0.1, 1]).statistic)


def test_webbs_weights_are_enumerated_too(data):
    data = data[data.g < 4]
    fit = esteq.ols("y ~ x", data, cluster="g")
    values = np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel()
    X = np.column_stack([np.ones(len(data)), data.x])
    draws, observed = refitted(data.y.to_numpy(), X, data.g.to_numpy(), np.array([[0, 1]]), 0, values)
    assert fit.wild_test("x", weights="webb").pvalue == share(abs(draws), abs(observed))
    assert "weights='webb'" in repr(fit.wild_test("x"))
    assert fit.confidence_set("x", test="wild").tolist() == [[-np.inf, np.inf]]


def test_random_draws_follow_the_seed_and_approach_the_enumeration(data):
    fit = esteq.ols("y ~ x + w", data, cluster="g")
    test = fit.wild_test("x", 0.3, draws=999, seed=1)
    assert test.pvalue == fit.wild_test("x", 0.3, draws=999, seed=1).pvalue
    assert abs(test.pvalue - fit.wild_test("x", 0.3).pvalue) < 0.06
    loaded = pickle.loads(pickle.dumps(test))
    assert (loaded.pvalue, repr(loaded)) == (test.pvalue, repr(test))


def test_rows_are_the_units_without_clusters(data):
    few = data.iloc[::25].assign(freq=[1, 2, 0, 1, 1, 2, 1])
    copies = few.loc[few.index.repeat(few.freq)]
    X = np.column_stack([np.ones(8), copies.x])
    draws, observed = refitted(copies.y.to_numpy(), X, np.arange(8), np.array([[0, 1]]), 0)
    for fit in (esteq.ols("y ~ x", copies), esteq.ols("y ~ x", few, freq="freq")):
        assert fit.wild_test("x").pvalue == share(abs(draws), abs(observed))


def test_a_nonlinear_psi_has_the_bootstrap_of_its_linearisation(data):
    y, X, g = (
        1.0 * (data.y > 0).to_numpy(),
        np.column_stack([np.ones(len(data)), data.x, data.w]),
        data.g.to_numpy(),
    )
    restricted = np.insert(esteq.glm(y, X[:, [0, 2]], family="binomial").params, 1, 0)
    p = expit(X @ restricted)
    working = X @ restricted + (y - p) / (p * (1 - p))
    draws, observed = refitted(working, X, g, np.array([[0, 1, 0]]), 0, weights=p * (1 - p))
    for fit in (
        esteq.glm(y, X, family="binomial", cluster=g),
        esteq.fit(lambda y, X, b: X * (y - expit(X @ b))[:, None], y, X, init=np.zeros(3), cluster=g),
        esteq.mle(lambda y, X, b: y * (X @ b) - np.logaddexp(0, X @ b), y, X, init=np.zeros(3), cluster=g),
    ):
        assert fit.wild_test(1).pvalue == share(abs(draws), abs(observed))


@pytest.mark.parametrize("model", ["ols", "glm", "quantile", "gee"])
def test_the_set_ends_where_the_test_rejects(data, model):
    data["y"] = data.y > 0 if model == "glm" else data.y
    options = {"family": "binomial"} if model == "glm" else {}
    fit = getattr(esteq, model)("y ~ w" if model == "quantile" else "y ~ x + w", data, cluster="g", **options)
    found = fit.confidence_set("w", 0.9, "wild")
    for limit, outward in ((found[0, 0], -1), (found[-1, 1], 1)):
        # A quantile's p-value is jagged, as one residual is zero and may have either sign, so it is averaged.
        steps = (
            outward
            * fit["w"].se[0]
            * (np.linspace(0.05, 0.4, 8) if model == "quantile" else np.array([1e-3]))
        )
        beyond, within = (
            [fit.wild_test("w", limit + step).pvalue for step in side] for side in (steps, -steps)
        )
        assert np.mean(beyond) <= 0.1 < np.mean(within)


def test_declared_clusters_are_kept_and_other_dependence_is_refused(data):
    fit = esteq.ols("y ~ x + w + C(g)", data, cluster="g")
    for other in (fit.with_cov("CR2"), fit.with_cov(esteq.cov.Jackknife()), pickle.loads(pickle.dumps(fit))):
        assert other.wild_test("x").pvalue == fit.wild_test("x").pvalue
    for other in (fit.with_cov(cluster=["g", "year"]), fit.with_cov(esteq.cov.HAC(2))):
        with pytest.raises(CovarianceError, match="one dimension of clusters"):
            other.wild_test("x")
    with pytest.raises(CovarianceError, match="no test of"):
        fit.wild_test("C(g)[T.3]")
    for options in (
        {"draws": 0},
        {"weights": "normal"},
        {"seed": -1},
        {"value": [1, 2]},
        {"alternative": "more"},
    ):
        with pytest.raises(InputError):
            fit.wild_test("x", **options)
    with pytest.raises(InputError, match="cannot take"):
        fit.wild_test(lambda b: np.exp(b["x"]), -1)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("factors", [["g"], ["g", "year"], ["many", "year"]])
@pytest.mark.parametrize("options", [{"cluster": "g", "weights": "weights"}, {"freq": "freq", "cov": "HC1"}])
def test_absorbed_effects_are_dummies(data, family, factors, options):
    rows = np.arange(len(data))
    data = data.assign(many=rows % 23, weights=1.0 + rows % 3, freq=1 + rows % 2, y=np.exp(data.y / 3))
    mean = np.exp if family == "poisson" else lambda eta: eta

    def psi(y, X, t):
        r = y - mean(X @ t["beta"] + sum(t[factor] for factor in factors))
        return {"beta": X * r[:, None]} | dict.fromkeys(factors, r)

    init = {"beta": np.zeros(2)} | {factor: esteq.Effects(data[factor]) for factor in factors}
    columns = {key: data.get(name, name) for key, name in options.items()}
    absorbed = esteq.fit(psi, data.y, data[["x", "w"]], init=init, names=["x", "w"], **columns)
    dummies = esteq.glm("y ~ x + w" + "".join(f" + C({f})" for f in factors), data, family=family, **options)
    for name, value in (("x", 0.05), (["x", "w"], [0.05, 0.35])):
        ours, theirs = (fit.wild_test(name, value, 199, seed=1) for fit in (absorbed, dummies))
        assert_allclose([ours.statistic, ours.pvalue], [theirs.statistic, theirs.pvalue], 1e-6)
    if "cluster" in options:
        assert_allclose(*(fit.with_cov("CR3").score_test("x").pvalue for fit in (absorbed, dummies)), 1e-6)
    if family == "poisson" and factors != ["g", "year"]:
        return
    test = "wild" if family == "gaussian" else "score"
    assert_allclose(
        *(fit.confidence_set("x", test=test, draws=199) for fit in (absorbed, dummies)), atol=1e-5
    )
