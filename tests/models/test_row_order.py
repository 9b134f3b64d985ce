"""A lag without time= gives the clean result or a message, whatever the order of the rows."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq.errors import InputError

rng = np.random.default_rng(0)
PANEL = pd.DataFrame({"firm": np.repeat(np.arange(20), 6), "year": np.tile(np.arange(2000, 2006), 20)})
PANEL = PANEL.assign(x=rng.normal(size=120), y=rng.normal(size=120), staff=rng.integers(1000, size=120))
SERIES = PANEL[["x", "y"]]
DAYS = pd.bdate_range("2020-01-01", periods=120)
BY_FIRM, BARE = "y ~ lag(x, by=firm)", "y ~ lag(x)"


def shuffled(frame):
    return frame.sample(frac=1, random_state=1)


@pytest.mark.parametrize(
    ("formula", "frame", "name"),
    [
        (BY_FIRM, shuffled(PANEL), "'year'"),
        (BY_FIRM, shuffled(PANEL).reset_index(drop=True), "'year'"),
        (BY_FIRM, pl.from_pandas(shuffled(PANEL)), "'year'"),
        (BY_FIRM, shuffled(PANEL).sort_values("firm"), "'year'"),
        (BY_FIRM, PANEL[::-1].assign(row=range(120)), "'year'"),
        (BY_FIRM, shuffled(PANEL).set_index("year"), "the index"),
        (BY_FIRM, shuffled(PANEL).drop(columns="year"), "the index"),
        (BARE, shuffled(SERIES), "the index"),
        (BARE, SERIES.set_axis(DAYS)[::-1], "the index"),
        (BARE, SERIES.set_axis(pd.period_range("2000", periods=120, freq="M"))[::-1], "the index"),
        (BARE, shuffled(SERIES.assign(day=DAYS)).reset_index(drop=True), "'day'"),
        (BARE, shuffled(SERIES.assign(day=DAYS.astype(str))).reset_index(drop=True), "'day'"),
        (BARE, shuffled(SERIES.assign(t=2000 + np.arange(120) / 12)).reset_index(drop=True), "'t'"),
    ],
)
def test_rows_that_are_seen_to_be_out_of_order_are_refused(formula, frame, name):
    with pytest.raises(InputError, match=f"not in the order of {name}"):
        esteq.ols(formula, frame)


@pytest.mark.parametrize(
    "frame",
    [
        shuffled(PANEL).reset_index(drop=True).sort_values("year"),
        PANEL.assign(to_go=2010 - PANEL.year, notes=[[1]] * 120),
        shuffled(PANEL.assign(year=PANEL.year + rng.random(120))).reset_index(drop=True).sort_values("year"),
        PANEL.drop(columns="year"),
    ],
)
def test_rows_in_order_give_the_lag_by_time(frame):
    expected, fit = esteq.ols("y ~ lag(x, by=firm, time=year)", shuffled(PANEL)), esteq.ols(BY_FIRM, frame)
    for found in fit, pickle.loads(pickle.dumps(fit)):
        assert_allclose([found.params, found.se], [expected.params, expected.se])
        assert_allclose(found.marginal_effects().params, expected.params[1])


def test_time_none_says_that_the_order_is_meant():
    frame = shuffled(PANEL)
    expected = esteq.ols("y ~ before", frame.assign(before=frame.groupby("firm").x.shift()))
    assert_allclose(esteq.ols("y ~ lag(x, by=firm, time=None)", frame).params, expected.params)


def test_new_rows_must_be_in_order_too():
    with pytest.raises(InputError, match="order of 'year'"):
        esteq.ols(BY_FIRM, PANEL).predict(shuffled(PANEL))


def test_a_skipped_period_is_ambiguous_in_a_panel():
    with pytest.raises(InputError, match="'year' skips some"):
        esteq.ols(BY_FIRM, PANEL.drop(index=[3, 50]))
    assert esteq.ols(BY_FIRM, PANEL.drop(index=[0, 11])).nobs == 98  # a late start and an early end


def test_autocorrelated_errors_need_the_rows_in_order():
    with pytest.raises(InputError, match=r"ar1 takes .* order of 'day'"):
        esteq.ols("y ~ x", shuffled(SERIES.assign(day=DAYS)), ar1="estimate")
