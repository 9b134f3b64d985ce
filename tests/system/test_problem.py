"""The options of `fit`, as `pose` reads them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from checks import unrecordable
from numpy.testing import assert_allclose

import esteq

rng = np.random.default_rng(0)
x = rng.normal(size=200)
y = 1 + x + rng.normal(size=200)


def corrected(y, x, t):
    residual = y - t["a"] - t["b"] * x
    return {"a": residual, "b": residual * x + t["b"] * t["noise"]}


@pytest.mark.parametrize("psi", [corrected, unrecordable(corrected)])
@pytest.mark.parametrize("cov", ["HC0", "HC3", esteq.cov.Jackknife()])
def test_a_parameter_that_is_held_needs_no_equation(psi, cov):
    known = esteq.fit(
        lambda y, x, t: corrected(y, x, {**t, "noise": 0.2}), y, x, init={"a": 0, "b": 0}, cov=cov
    )
    held = esteq.fit(psi, y, x, init={"noise": 0, "a": 0, "b": 0}, fixed={"noise": 0.2}, cov=cov)
    for fit in held, pickle.loads(pickle.dumps(held)).with_cov(cov):
        assert_allclose(fit[["a", "b"]].params, known.params)
        assert_allclose(fit[["a", "b"]].cov, known.cov, rtol=1e-6)
        assert "noise" in str(fit)
    assert_allclose(held.scores[:, 1:], known.scores, atol=1e-8)
    assert_allclose(held.bread[1:, 1:], known.bread, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_iter": 0}, "whole number"),
        ({"nuisance": [True, False]}, "not True and False"),
        ({"fixed": {0: [1, 2]}}, "2 values for 1"),
        ({"fixed": [0, 1]}, "Every parameter is fixed"),
        ({"bounds": [(0, 1)]}, "pair for each"),
        ({"bounds": {0: 3}}, "low < high"),
        ({"bounds": {0: (1, 2)}}, "outside its bounds"),
        ({"weights": x > 0, "freq": x <= 0}, "weight of zero"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(esteq.InputError, match=message):
        esteq.fit(lambda y, x, t: (y - t[0], x - t[1]), y, x, init=[0, 0], **options)


def test_weights_that_are_labelled_by_group_must_be_in_the_order_of_the_groups():
    groups = np.arange(200) // 4
    psi, weights = esteq.rowwise(lambda y, m: (y - m).sum(), by=groups), pd.Series(rng.uniform(1, 5, 50))
    assert_allclose(esteq.fit(psi, y, init=0, weights=weights).params, np.average(y, weights=weights[groups]))
    with pytest.raises(esteq.InputError, match="sort_index"):
        esteq.fit(psi, y, init=0, weights=weights[::-1])


def test_differences_take_over_where_an_exact_slope_is_not_finite():
    rng = np.random.default_rng(0)
    x, y = np.maximum(rng.normal(size=200), 0), rng.normal(size=200)

    def psi(y, x, b):
        diagonal = np.stack([np.column_stack([b * x, 0 * x]), np.column_stack([0 * x, x > 0])], 1)
        return x * (y - np.linalg.det(diagonal))

    fit, slope = esteq.fit(psi, y, x, init=1), x @ y / (x @ x)
    assert_allclose([*fit.params, *fit.se], [slope, np.linalg.norm(x * (y - slope * x)) / (x @ x)], rtol=1e-6)


def means(y, t):
    """The mean of each column, under whatever keys `t` has."""
    return {key: y[:, place] - t[key] for place, key in enumerate(t)}


COLUMNS = np.random.default_rng(0).normal(size=(50, 3))


def test_fixed_goes_by_label_and_by_key_before_position():
    free = COLUMNS.mean(axis=0)
    fit = esteq.fit(means, COLUMNS, init={2: 0, 1: 0, 0: 0}, fixed={0: 5})
    assert_allclose(fit.params, [*free[:2], 5])
    fit = esteq.fit(means, COLUMNS, init=dict.fromkeys("abc", 0), fixed=pd.Series({"c": 1}))
    assert_allclose(fit.params, [*free[:2], 1])
    fit = esteq.fit(
        lambda y, t: {"pair": y[:, :2] - t["pair"], "last": y[:, 2] - t["last"]},
        COLUMNS,
        init={"pair": pd.Series(0.0, ["a", "b"]), "last": 0},
        fixed={"pair": pd.Series({"b": 2, "a": 1})},
    )
    assert_allclose(fit.params, [1, 2, free[2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": [False, True, False]}, "not True and False"),
        ({"fixed": [0], "names": ["2", "1", "0"]}, "a position or a name"),
        ({"weights": np.full(50, 1e-200)}, "too extreme"),
    ],
)
def test_options_that_could_be_misread_are_refused(options, message):
    with pytest.raises(esteq.InputError, match=message):
        esteq.fit(lambda y, b: y - b, COLUMNS, init=np.zeros(3), **options)


def test_a_series_must_have_the_order_of_the_rows_of_psi():
    frame = pd.DataFrame({"y": COLUMNS[:, 0], "g": np.arange(50) // 5, "w": 1 + COLUMNS[:, 1] ** 2})
    turned = frame[::-1]
    for psi, data, options in (
        (lambda b: turned["y"].to_numpy() - b, (), {"cluster": frame["g"]}),
        (lambda y, b: y - b, (COLUMNS[:, 0],), {"weights": frame["w"], "cluster": turned["g"]}),
        (lambda d, b: (d.y - b).groupby(d.g).sum(), (frame,), {"weights": frame.groupby("g").w.sum()[::-1]}),
    ):
        with pytest.raises(esteq.InputError, match="in another order"):
            esteq.fit(psi, *data, init=0, **options)
    fit = esteq.fit(lambda b: frame.y.values - b, init=0, cluster=frame["g"])
    assert_allclose(fit.params, frame.y.mean())


def test_gaps_are_seen_in_a_count_and_in_a_band():
    frame = pd.DataFrame({"y": COLUMNS[:, 0], "m": np.where(COLUMNS[:, 1] > 0.5, np.nan, COLUMNS[:, 2])})
    with pytest.raises(esteq.PsiError, match="other rows"):
        esteq.fit(lambda d, b: d.m.fillna(0) * len(d) / float(d.m.count()) - float(b), frame, init=0)
    with pytest.raises(esteq.InputError, match="quietly counts"):
        esteq.fit(lambda d, b: d.m.between(-0.5, 0.5) * d.y - b, frame, init=0)


def test_an_equation_is_named_by_its_place_among_all_the_blocks_of_its_key():
    y, x = np.arange(9.0), np.r_[np.nan, np.ones(8)]
    with pytest.raises(esteq.InputError, match=r"equation 'b\[1\]'"):
        esteq.fit(lambda y, x, t: {"b": [y - t["b"][0], x - t["b"][1]]}, y, x, init={"b": np.zeros(2)})
