"""What one row alone determines has no sandwich error, and everything else keeps its own."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import esteq
from esteq.cov import HAC, Bootstrap, Cluster, Survey


def ols(y, X, b):
    return X * (y - X @ b)[:, None]


def poisson(y, X, b):
    return X * (y - np.exp(X @ b))[:, None]


def sample(n=60, lone=(5,), seed=0):
    """An intercept, a slope, a sound dummy, and a dummy for each lone row."""
    rng = np.random.default_rng(seed)
    x, rows = rng.normal(size=n), np.arange(n)
    X = np.column_stack([x**0, x, rows % 3 == 0, *(rows == row for row in lone)])
    return np.exp(x / 2 + rng.normal(size=n) / 2), X


def fit(y, X, psi=ols, **options):
    return esteq.fit(psi, y, X, init=np.zeros(X.shape[1]), **options)


def withheld(estimate):
    return np.flatnonzero(np.isnan(estimate.se)).tolist()


@pytest.mark.parametrize("n", [60, 30_000])
@pytest.mark.parametrize("shift", [0, 1e6])
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_only_the_dummies_are_withheld_in_any_units(n, shift, unit):
    y, X = sample(n, (0, 7))
    result = fit(y * unit, (X + np.array([0, shift, 0, 0, 0])) * [1, 1 / unit, 1, 1, unit])
    assert withheld(result) == [3, 4]
    assert_allclose(result.se[1:3] / [unit**2, unit], sm.OLS(y, X).fit().HC0_se[1:3], rtol=1e-6)


@pytest.mark.parametrize(
    "cov",
    [
        "HC0",
        "HC1",
        HAC(2),
        Survey(),
        Cluster(np.arange(60) % 12),
        Cluster(np.arange(60) % 12, kind="CR2"),
        Bootstrap(20, "wild", seed=0),
        Bootstrap(20, "bayesian", seed=0, workers=1),
    ],
    ids=repr,
)
@pytest.mark.parametrize("psi", [ols, poisson, lambda y, X, b: poisson(y, X, np.array([*map(float, b)]))])
def test_every_covariance_of_the_scores(psi, cov):
    result = fit(*sample(), psi).with_cov(cov)
    assert withheld(result) == [3] and "row 5:" in " ".join(str(result).split())
    with pytest.raises(esteq.CovarianceError, match="alone determines"):
        result.wald(np.eye(4)[2:])
    assert result.wald(np.eye(4)[1:3]).pvalue < 1


def test_a_model_based_covariance_has_every_error():
    y, X = sample()
    assert_allclose(fit(y, X, cov="homoskedastic").se, sm.OLS(y, X).fit().bse)


@pytest.mark.parametrize("n", [60, 200_000])
def test_a_lone_reference_level_leaves_the_other_contrasts(n):
    y, X = sample(n)
    group = np.where(X[:, 3], "a", np.where(X[:, 2], "b", "c"))
    group[9] = "d"
    result = esteq.ols("y ~ x + group", {"y": y, "x": X[:, 1], "group": group})
    assert [result.names[place] for place in np.flatnonzero(result.se > 0)] == ["x"]
    assert result.transform(lambda b: b["group[T.b]"] - b["group[T.c]"]).se > 0


@pytest.mark.parametrize("value", [0.0, 0.1, 1e9])
def test_a_mean_of_one_row_in_a_stack(value):
    def psi(y, one, t):
        return one * (y - t[0]), (1 - one) * (y - t[1]), t[0] - t[1] - t[2], 2 * t[1] - t[3]

    y, X = sample()
    y[5] = value
    assert withheld(esteq.fit(psi, y, X[:, 3], init=np.ones(4))) == [0, 2]


def test_averages_that_hardly_rest_on_it_keep_their_errors():
    y, X = sample(600)
    frame = pd.DataFrame({"y": y, "x": X[:, 1], "a": X[:, 2], "one": X[:, 3]}, np.arange(600) + 100)
    result = esteq.glm("y ~ x + a + one", frame, family="poisson")
    assert "row 105 " in " ".join(str(result).split())
    assert withheld(result.predict()) == [5]
    assert withheld(result.marginal_effects()) == [2] and withheld(result.average_prediction()) == []


def test_a_factor_with_many_levels_of_one_row():
    y, X = sample(3000)
    level = np.where(np.arange(3000) < 40, 100 + np.arange(3000), np.arange(3000) % 50)
    result = esteq.ols("y ~ x + C(level)", {"y": y, "x": X[:, 1] * (level != 101), "level": level})
    assert withheld(result) == list(range(51, 91)) and result.average_prediction().se > 0


@pytest.mark.parametrize("seed", range(6))
def test_an_exact_row_is_not_taken_for_changed_data(seed):
    result = fit(*sample(300, seed=seed), poisson)
    assert abs(result.scores[5]).max() < 1e-8 and withheld(result.with_cov("HC1")) == [3]


def test_an_outcome_far_from_zero():
    y, X = sample()
    assert withheld(fit(y + 1e10, X)) == [3] and withheld(fit(y + 1e10, X[:, :3])) == []


def test_the_cross_check_has_no_ratio_for_a_withheld_error():
    compared = fit(*sample()).compare()
    assert np.flatnonzero(np.isnan(compared.rav)).tolist() == [3] and np.isnan(compared.rav_pvalues[3])


@pytest.mark.parametrize("reference", [False, True])
def test_gmm_names_the_moment_that_it_cannot_weigh(reference):
    y, X = sample()
    X[:, 3] = X[:, 3] != reference
    Z = np.column_stack([X, X[:, 1] ** 2])
    assert withheld(esteq.gmm(esteq.equations.iv, y, X, Z, init=np.zeros(4), steps=1))[-1] == 3
    with pytest.raises(esteq.CovarianceError, match="dummy of one row"):
        esteq.gmm(esteq.equations.iv, y, X, Z, init=np.zeros(4))


def test_copies_and_weights():
    y, X = sample(lone=(5, 6))
    X[7, 4] = 1
    assert withheld(fit(y, X)) == [3]
    assert withheld(fit(y, X, weights=np.arange(60) * (np.arange(60) != 7))) == [3, 4]
    assert withheld(fit(y, X, freq=1 + (np.arange(60) == 5))) == []


def test_estimates_from_elsewhere():
    y, X = sample()
    assert withheld(esteq.sandwich(ols, y, X, at=fit(y, X).params.round(3))) == [3]


@pytest.mark.parametrize("n", [60, 30_000])
def test_other_equations_without_meat_are_no_lone_rows(n):
    def psi(y, x, t):
        return (
            y - t[0],
            -y - t[1],
            x - t[2],
            y - x - t[3],
            t[0] / t[4] - 1,
            t[0] + t[2] - t[5],
            0 * y + 3 - t[6],
        )

    y, X = sample(n)
    assert withheld(esteq.fit(psi, y, X[:, 1], init=np.ones(7))) == []
    assert_allclose(fit(X[:, :3] @ [1, 2, 3], X[:, :3]).se, 0, atol=1e-12)


def test_built_in_models():
    y, X = sample(200)
    Z = X + np.outer(np.cos(np.arange(200)), [0, 1, 0, 0])
    assert withheld(esteq.iv(y, X, Z)) == withheld(esteq.robust(y, X)) == [3]
    assert withheld(esteq.cox(y, X[:, 1:], event=X[:, 0])) == [2]


@pytest.mark.parametrize("cov", [lambda ids: None, Cluster, lambda ids: Survey(psu=ids)])
def test_partitions_withhold_what_memory_does(cov):
    y, X = sample(600, [450])
    ids = np.arange(600) % 8
    X[:, 2] = ids > 0  # one cluster is the reference, so that no equation of its own cancels
    with dask.config.set(scheduler="synchronous"):
        result = fit(da.from_array(y, 250), da.from_array(X, (250, 4)), cov=cov(da.from_array(ids, 250)))
    assert withheld(result) == ([3] if cov(ids) is None else [0, 2, 3])
    assert_allclose(result.se, fit(y, X, cov=cov(ids)).se, rtol=1e-7)
