"""A result gives the right error or a message, after its data have been edited as in a notebook."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import esteq
from esteq import InputError
from esteq.cov import Cluster

MEANS = {
    "psi": lambda frame: esteq.fit(lambda d, mean: d.y - mean, frame, init=0),
    "formula": lambda frame: esteq.ols("y ~ 1", frame),
    "stack": lambda frame: esteq.stack({"y": esteq.ols("y ~ 1", frame), "x": esteq.ols("x ~ 1", frame)})[0],
}
each_mean = pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    g = rng.integers(40, size=200)
    y = rng.normal(size=10)[g // 4] + rng.normal(size=200)
    return pd.DataFrame({"g": g, "h": np.arange(200) % 7, "x": rng.normal(size=200), "y": y})


def clustered_error(y, groups):
    totals = (y - y.mean()).groupby(groups).sum() / len(y)
    return np.sqrt(len(totals) / (len(totals) - 1) * (totals**2).sum())


@each_mean
def test_a_name_means_the_column_as_it_was_fitted(mean, frame):
    fit, expected = mean(frame), clustered_error(frame.y, frame.g)
    frame["g"] = frame.g // 4
    with pytest.warns(RuntimeWarning, match="'g' has changed since the fit"):
        assert_allclose(fit.with_cov(cluster="g").se, expected)
    assert_allclose(fit.with_cov(cluster=frame.g).se, clustered_error(frame.y, frame.g))


@each_mean
def test_a_column_that_was_added_later_may_be_named(mean, frame):
    fit, name = mean(frame), "new"
    frame[name] = frame.g // 4
    for options in {"cluster": name}, {"cov": Cluster(name)}, {"cluster": [name]}:
        assert_allclose(fit.with_cov(**options).se, clustered_error(frame.y, frame[name]))
    assert_allclose(fit.with_cov(cluster=[name, "h"]).se, mean(frame).with_cov(cluster=[name, "h"]).se)


@each_mean
@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_a_frame_that_was_sorted_in_place(mean, frame):
    fit, before = mean(frame), frame.g
    expected = clustered_error(frame.y, frame.g)
    frame.sort_values("g", inplace=True, ignore_index=True)
    for cluster in "g", before:
        assert_allclose(fit.with_cov(cluster=cluster).se, expected)
    for cluster in frame.g, frame.g.to_numpy(), frame.g // 2:
        with pytest.raises(InputError, match="reordered"):
            fit.with_cov(cluster=cluster)


@each_mean
@pytest.mark.parametrize("nullable", [False, True])
def test_a_placebo_in_another_column_changes_nothing(mean, nullable, frame):
    fit = mean(frame := frame.convert_dtypes() if nullable else frame)
    frame["h"] = frame.h.array[::-1]
    assert_allclose(fit.with_cov(cluster=frame.g + 1).se, clustered_error(frame.y, frame.g))


@pytest.mark.parametrize("size", [200, 5000])
def test_an_array_that_was_shuffled_in_place(size):
    rng = np.random.default_rng(0)
    y = rng.normal(size=size)
    fit = esteq.fit(lambda y, mean: y - mean, y, init=0, cluster=np.arange(size) % 10)
    rng.shuffle(y)
    for one in fit, pickle.loads(pickle.dumps(fit)):
        with pytest.raises(InputError, match="reordered"):
            one.with_cov("CR0")


def test_gmm_tests_nothing_on_an_array_that_was_shuffled_in_place():
    rng = np.random.default_rng(0)
    y = rng.normal(size=200)
    fit = esteq.gmm(lambda y, m: (y - m, (y - m) ** 3), y, init=0, cluster=np.arange(200) // 20, steps=1)
    rng.shuffle(y)
    for test in fit.j_test, lambda: fit.score_test(0), lambda: fit.wild_test(0):
        with pytest.raises(InputError, match="reordered"):
            test()


def test_likelihoods_of_an_outcome_that_has_changed_are_not_compared(frame):
    def loglik(d, t):
        return stats.norm.logpdf(d.y, t["a"] + t["b"] * d.x, np.exp(t["s"]))

    init = {"a": 0, "b": 0, "s": 0}
    null = esteq.mle(loglik, frame, init=init, fixed=["b"])
    statistic = esteq.mle(loglik, frame, init=init).lr_test(null).statistic
    assert_allclose(statistic, -200 * np.log(1 - frame.x.corr(frame.y) ** 2), 1e-6)
    frame["y"] = frame.y.clip(-1, 1)
    with pytest.raises(InputError, match="different outcomes"):
        esteq.mle(loglik, frame, init=init).lr_test(null)
