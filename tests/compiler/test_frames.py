"""The methods of frames in a record. pandas skips missing values, also where NumPy hands a frame to it."""

import numpy as np
import pandas as pd
import pytest
from checks import slopes
from numpy.testing import assert_allclose

import esteq

FRAME = pd.DataFrame(np.random.default_rng(0).normal(3, size=(60, 3)), columns=["a", "b", "c"])
FRAME.iloc[::7, 1] = FRAME.iloc[::5, 2] = np.nan


@pytest.mark.parametrize("name", ["mean", "sum", "prod", "min", "max", "std", "var"])
@pytest.mark.parametrize("as_method", [False, True])
def test_along_a_row(name, as_method):
    def reduced(frame):
        return getattr(frame, name)(axis=1) if as_method else getattr(np, name)(frame, axis=1)

    frame = FRAME[FRAME.count(axis=1) > 1]
    fit, values = esteq.fit(lambda d, b: reduced(d) - b, frame, init=1), reduced(frame)
    assert fit.route == "factored"
    assert_allclose([*fit.params, *fit.se], [values.mean(), values.std(ddof=0) / len(frame) ** 0.5])


def test_of_values_that_depend_on_the_parameters():
    fit = esteq.fit(lambda d, b: (d - b).sum(axis=1), FRAME, init=1)
    assert fit.route == "factored"
    assert_allclose(fit.params, np.nanmean(FRAME))


def test_a_stacked_mean_of_a_column():
    fits = [
        esteq.fit(lambda d, b, mean=mean: (d["a"] - mean(d["b"])) ** 2 - b, FRAME, init=1)
        for mean in (np.mean, np.nanmean)
    ]
    assert_allclose(fits[0].se, fits[1].se)


def test_filling_with_the_mean_carries_its_error():
    fit = esteq.fit(lambda y, b: y.fillna(y.mean()) - b, FRAME["b"], init=1)
    seen = FRAME["b"].dropna()
    assert_allclose([*fit.params, *fit.se], [seen.mean(), seen.std(ddof=0) / len(seen) ** 0.5])


@pytest.mark.parametrize(
    "rows",
    [
        lambda X, r: X.mul(r, axis=0),
        lambda X, r: X.multiply(r.clip(lower=-1, upper=1), axis="index"),
        lambda X, r: X.div(r.pow(2).add(9), axis=0).mul(r, axis=0),
        lambda X, r: X.sub([0, 1]).mul(r.where(X["u"] > 0, r / 2), axis=0),
    ],
)
def test_the_arithmetic_of_frames_is_recorded(rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"one": 1.0, "u": rng.normal(size=60), "y": rng.normal(size=60)})

    def psi(d, names, b):
        return rows(d[names], d["y"] - d[names] @ b)

    fit = esteq.fit(psi, frame, ["one", "u"], init=[0, 0])
    assert fit.route == "factored", fit.route_reason
    scores = psi(frame, ["one", "u"], fit.params).to_numpy()
    inverse = np.linalg.inv(slopes(lambda b: psi(frame, ["one", "u"], b).to_numpy().sum(0), fit.params, 1e-6))
    assert_allclose(fit.cov, inverse @ scores.T @ scores @ inverse.T, rtol=1e-6)


@pytest.mark.parametrize(
    "weight",
    [
        lambda d: d.g.isin([1, 2]),
        lambda d: d.s.map({"low": 1.0, "high": 3.0}),
        lambda d: d.s.str.len(),
        lambda d: d.iloc[:, 0] ** 2,
        lambda d: d.loc[:, "g"],
    ],
)
def test_any_method_of_the_data_alone_is_recorded(weight):
    d = FRAME[["a"]].assign(g=np.arange(60) % 4, s=["low", "high"] * 30)
    fit = esteq.fit(lambda d, mean: weight(d) * (d.a - mean), d, init=0)
    w, mean = weight(d), np.average(d.a, weights=weight(d))
    assert fit.route == "factored", fit.route_reason
    assert_allclose([fit.params[0], fit.se[0]], [mean, np.linalg.norm(w * (d.a - mean)) / w.sum()])


@pytest.mark.parametrize("centre", [lambda d: d.a.median(), lambda d: d.groupby("g").a.transform("mean")])
def test_such_a_method_may_not_mix_rows(centre):
    with pytest.raises(esteq.PsiError, match="other rows"):
        esteq.fit(lambda d, b: (d.a - centre(d)) ** 3 - b, FRAME.assign(g=np.arange(60) % 4), init=0)
