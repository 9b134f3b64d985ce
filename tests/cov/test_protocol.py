"""What other packages rely on: blocks of rows, meats away from a root, and rows of psi that mix."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq.api.problem import pose
from esteq.cov import HAC, Bootstrap, Cluster, Conley, DriscollKraay, Jackknife, Survey
from esteq.cov.choose import choose, estimate
from esteq.data.base import Data
from esteq.data.rows import Rows
from esteq.influence.base import Influence
from esteq.influence.root import scores_at
from esteq.influence.scores import Scores


def ols(y, X, b):
    return X * (y - X @ b)[:, None]


def test_many_blocks_give_the_answer_of_one():
    rng, n = np.random.default_rng(0), 90_000
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    y, few, many = rng.normal(size=n), rng.integers(40, size=n), rng.integers(30_000, size=n)
    options = {"init": np.zeros(3), "weights": rng.integers(3, size=n)}
    blocks = esteq.fit(ols, y, X, **options)
    whole = esteq.fit(lambda y, X, b: ols(y, X, np.array([float(v) for v in b])), y, X, **options)
    assert blocks._root.reduce(lambda block: 1) > 1 == whole._root.reduce(lambda block: 1)
    for cov in (
        "HC5",
        "homoskedastic",
        Cluster(few, many),
        Cluster(few, kind="CR2"),
        Cluster(many, kind="CR3"),
        Cluster(few, kind="FG"),
        HAC(),
        Survey(few, many),
    ):
        assert_allclose(blocks.with_cov(cov).se, whole.with_cov(cov).se, rtol=1e-7)


rng = np.random.default_rng(1)
y, w, ids = rng.normal(size=30), rng.uniform(1, 2, 30), np.arange(30) % 6
same, lag = ids[:, None] == ids, abs(np.arange(30)[:, None] - np.arange(30))


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("cov", "weights"),
    [
        ("HC0", np.eye(30)),
        ("HC1", np.eye(30) * 30 / 29),
        (Cluster(ids), same * 6 / 5),
        (HAC(lags=1), np.maximum(1 - lag / 2, 0)),
        (DriscollKraay(ids, lags=0), same),
        (Conley(ids, ids, 1), same),
        (Survey(psu=ids), (same - 1 / 6) * 6 / 5),
    ],
)
def test_meat_of_more_moments_than_parameters(cov, weights, centred):
    system = pose(lambda y, b: (y - b, y**3 - b), (y,), 0, weights=w, extra=True).system
    moments = np.column_stack([y - 2, y**3 - 2])
    moments = w[:, None] * (moments - centred * np.average(moments, 0, w))
    meat = choose(cov).variance_of_sum(scores_at(system, np.array([2.0]), centred=centred))
    assert_allclose(meat, moments.T @ weights @ moments)
    with pytest.raises(esteq.CovarianceError, match="needs a fitted model"):
        Cluster(ids, kind="CR2").variance_of_sum(scores_at(system, np.array([2.0])))


def test_bare_scores_give_every_plain_sandwich_and_refuse_the_rest():
    block = SimpleNamespace(rows=np.arange(30), scores=(y - y.mean())[:, None], weights=None, freq=None)
    scores = Scores(Data(Rows(30)), lambda f, *aligned: f(block, *aligned), 1)
    influence = Influence(
        scores, y.mean(keepdims=True), np.eye(1), 30 * np.eye(1), np.eye(1) / 30, np.zeros(1)
    )
    fit = esteq.fit(lambda y, b: y - b, y, init=0)
    for cov in ("HC1", Cluster(ids, lag[0] % 5), HAC(), Survey(psu=ids), Bootstrap(9, "wild", seed=0)):
        assert_allclose(estimate(choose(cov), influence).matrix, fit.with_cov(cov).cov)
    for cov in ("HC3", "information", "homoskedastic", Cluster(ids, kind="CR2"), Jackknife(), Bootstrap()):
        with pytest.raises(esteq.CovarianceError, match="only influence values are known"):
            estimate(choose(cov), influence)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("HAC", r"HAC\(lags"),
        ("Newey-West", r"HAC\(lags"),
        ("bootstrap", r"Bootstrap\(\)"),
        ("cluster", "cluster=labels"),
    ],
)
def test_names_from_other_tools_point_to_ours(name, words):
    with pytest.raises(esteq.InputError, match=words):
        choose(name)


def test_rows_may_mix_inside_the_units_of_a_covariance_alone():
    x, within = np.sin(np.arange(30)), np.eye(30) - same / 5

    def fit(cov):
        return esteq.fit(lambda y, x, b: x * (within @ (y - b * x)), y, x, init=0, cov=cov)

    demeaned = esteq.fit(ols, within @ y, within @ x[:, None], init=[0])
    for cov in (Cluster(ids, kind="CR2"), Survey(psu=ids), Jackknife(ids), Bootstrap(9, cluster=ids, seed=0)):
        assert_allclose(fit(cov).se, demeaned.with_cov(cov).se, rtol=1e-7)
    for cov in ("HC3", Cluster(np.arange(30) // 5), Jackknife(), Bootstrap(9)):
        with pytest.raises(esteq.PsiError, match="other rows"):
            fit(cov)
