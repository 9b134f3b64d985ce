import importlib
import io
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import esteq
from esteq import _progress
from esteq._packing import packed


def normal(rng):
    return rng.normal(2, 3, size=8)


def mean(y):
    return esteq.fit(lambda y, t: y - t["mean"], y, init={"mean": 0})


@pytest.fixture(scope="module")
def result():
    return esteq.simulate(normal, mean, 2, reps=800, cov=["HC0", "HC1"], workers=1)


def test_summaries_match_the_exact_distribution(result):
    t = stats.norm.ppf(0.975) * np.sqrt([7 / 8, 1])
    exact = {"bias": 0, "sd": 3 / np.sqrt(8), "se": 3 * np.sqrt([7 / 64, 1 / 8])}
    for name, value in (exact | {"coverage": 2 * stats.t.cdf(t, 7) - 1}).items():
        assert (abs(getattr(result, name)[:, 0] - value) < 3 * getattr(result, f"{name}_mcse")[:, 0]).all()
    assert_allclose(result.sd_mcse, result.sd / np.sqrt(2 * 799), rtol=0.15)
    assert_allclose(result.coverage_mcse, np.sqrt(result.coverage * (1 - result.coverage) / 799))


def test_summaries_match_a_plain_loop(result):
    samples = np.array([result.data(i)[0] for i in range(800)])
    means, errors = samples.mean(axis=1), stats.sem(samples, axis=1)
    row = result.to_frame().loc["mean", "HC1"]
    assert_allclose(
        [row.bias, row.bias_mcse, row.sd], [means.mean() - 2, stats.sem(means), means.std(ddof=1)]
    )
    assert_allclose([row.se, row.rmse], np.sqrt([np.mean(errors**2), np.mean((means - 2) ** 2)]))
    assert_allclose(row.coverage, np.mean(abs(means - 2) <= 1.959964 * errors))


def test_the_seed_alone_decides(result):
    again = esteq.simulate(normal, mean, 2, reps=800, cov=["HC0", "HC1"], workers=2)
    assert_array_equal(again.errors, result.errors)
    new = esteq.simulate(normal, np.mean, 2, reps=5, seed=None)
    assert_array_equal(esteq.simulate(normal, np.mean, 2, reps=5, seed=new.seed).estimates, new.estimates)
    assert not np.isin(new.estimates, result.estimates).any()


def test_a_users_globals_reach_the_workers_as_they_are_now(tmp_path, monkeypatch):
    (tmp_path / "a_study.py").write_text("CUT = 1\ndef task(i): return min(i, CUT)")
    monkeypatch.syspath_prepend(tmp_path)
    study = importlib.import_module("a_study")
    study.CUT = 5
    job = packed(study.task)
    del sys.modules["a_study"]
    assert pickle.loads(job)(9) == 5


def test_failures_are_counted_and_can_be_found():
    def fragile(y):
        if y[0] > 5:
            raise esteq.ConvergenceError("No root.")
        return mean(y)

    result = esteq.simulate(normal, fragile, 2, reps=60)
    bad = [i for i in range(60) if result.data(i)[0][0] > 5]
    assert [failure.replicate for failure in result.failures] == bad
    assert result.failed == len(bad) > 0
    assert_allclose(result.bias, np.nanmean(result.estimates) - 2)
    assert f"{len(bad)} × ConvergenceError" in repr(result)
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result))))
    assert copy.data(copy.failures[0].replicate)[0][0] > 5


def test_a_refused_covariance_fails_alone():
    result = esteq.simulate(normal, mean, 2, reps=10, cov=["HC0", "model"])
    assert result.failed.tolist() == [[0], [10]]
    assert result.bias[0] == result.bias[1]
    assert np.isnan(result.coverage[1])
    assert "CovarianceError in model" in repr(result)


def test_methods_of_every_kind_share_the_data():
    def methods(y):
        return {"fit": mean(y), "<b>": (y.mean(), y.std() / np.sqrt(8)), "median": np.median(y)}

    result = esteq.simulate(normal, methods, 2, reps=30, level=0.8)
    assert_allclose(result.lower[:, 0], result.lower[:, 1])
    assert not result.failed.any()
    assert np.isnan(result.coverage[2]) and result.sd[2] > 0
    assert "&lt;b&gt;" in result._repr_html_()
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_truth_is_matched_by_name():
    def moments(y):
        psi = lambda y, t: [y - t["mean"], (y - t["mean"]) ** 2 - t["var"]]  # noqa: E731
        return esteq.fit(psi, y, init={"mean": 0, "var": 1})

    named = esteq.simulate(normal, moments, {"var": 9, "mean": 2}, reps=10)
    assert named.names == ("var", "mean")
    assert_array_equal(named.bias[:, ::-1], esteq.simulate(normal, moments, [2, 9], reps=10).bias)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"truth": [1, 2]}, "2 values, for 1"),
        ({"truth": {"maen": 2}}, "Did you mean 'mean'"),
        ({"cov": "HC9"}, "Unknown covariance"),
        ({"reps": 1}, "reps"),
        ({"reps": 10**10}, "limit"),
        ({"level": 95}, "level"),
        ({"workers": 0}, "workers"),
        ({"seed": -1}, "seed"),
        ({"estimator": lambda y: None}, "must return a fit"),
        ({"estimator": np.mean, "cov": "HC1"}, "needs the estimator to return a fit"),
        ({"estimator": lambda y: np.linalg.inv(np.zeros((1, 1)))}, "every replicate"),
        ({"generate": lambda rng: np.random.default_rng().normal(size=8)}, "run twice"),
    ],
)
def test_errors_name_their_cause(changes, words):
    with pytest.raises(esteq.EsteqError, match=words):
        esteq.simulate(**{"generate": normal, "estimator": mean, "truth": 2, "reps": 5} | changes)


def test_a_bug_keeps_its_type_and_names_the_replicate():
    with pytest.raises(ZeroDivisionError) as caught:
        esteq.simulate(normal, lambda y: 1 / int(y[0] < 9), 2, workers=2)
    assert "In replicate" in caught.value.__notes__[0]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "DELAY", -1)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    esteq.simulate(normal, np.mean, 2, reps=20)
    assert ("Simulation" in stream.getvalue()) == terminal


def test_the_plot_marks_each_coverage(result):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert result.plot(ax) is ax
    assert_allclose(ax.lines[1].get_xdata(), 100 * result.coverage[:, 0])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["HC0", "HC1"]
    exact = stats.binomtest(round(800 * result.coverage[0, 0]), 800).proportion_ci(method="wilson")
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], 100 * np.array(exact), rtol=1e-6)
    with pytest.raises(esteq.InputError, match="No method gave intervals"):
        esteq.simulate(normal, np.mean, 2, reps=5).plot(ax)


def test_a_series_of_estimates_is_matched_to_the_truth_by_name():
    import pandas as pd

    def estimator(y):
        return pd.Series({"mean": y.mean(), "other": 9.0, "sd": y.std()}), pd.Series(
            {"mean": 0.1, "sd": 0.07}
        )

    result = esteq.simulate(lambda rng: rng.normal(size=100), estimator, {"sd": 1, "mean": 0}, reps=30)
    assert abs(result.bias).max() < 0.1
    assert np.allclose(result.se, [[0.07, 0.1]])


def test_estimates_that_change_places_need_a_truth_by_name():
    def generate(rng):
        return {name: rng.normal(size=30) for name in "xzy"}

    def methods(data):
        return {"first": esteq.ols("y ~ x + z", data), "second": esteq.ols("y ~ z + x", data)}

    def either(data):
        return methods(data)["first" if data["x"][0] > 0 else "second"]

    for estimator in methods, either:
        with pytest.raises(esteq.InputError, match="not always in the same place"):
            esteq.simulate(generate, estimator, [0, 0, 0], reps=10)
        assert esteq.simulate(generate, estimator, {"x": 0, "z": 0}, reps=10).names == ("x", "z")


@pytest.mark.parametrize("stacked", [False, True])
def test_a_series_under_a_key_of_the_truth_is_matched_by_label(stacked):
    import pandas as pd

    def generate(rng):
        return pd.DataFrame(rng.normal([1, 5], size=(100, 2)), columns=["u", "v"])

    def estimator(frame):
        start = pd.Series(0.0, frame.columns)
        if stacked:
            return esteq.stack({"m": esteq.fit(lambda frame, m: frame - m, frame, init=start)})
        return esteq.fit(lambda frame, t: frame - t["m"], frame, init={"m": start})

    result = esteq.simulate(generate, estimator, {"m": pd.Series({"v": 5, "u": 1})}, reps=5, workers=1)
    assert abs(result.bias).max() < 0.5
