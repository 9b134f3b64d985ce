"""A lag without time= gives the clean result or a message, whatever the order of the rows."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq.cov import HAC, Bootstrap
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


QUARTERS = pd.period_range("1990Q1", periods=120, freq="Q")
CLOCKS = {
    "19901": 10 * QUARTERS.year + QUARTERS.quarter,
    "199001": 100 * (1990 + np.arange(120) // 12) + np.arange(120) % 12 + 1,
    "1990.25": 1990 + np.arange(120) / 4,
    "dates": QUARTERS.to_timestamp(),
    "zoned": QUARTERS.to_timestamp().tz_localize("Europe/Paris"),
    "text": QUARTERS.to_timestamp().astype(str),
    "periods": QUARTERS,
    "business days": DAYS,
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_lag_reads_time_as_the_covariances_do(clock):
    frame = SERIES.assign(t=CLOCKS[clock], before=SERIES.x.shift())
    fit, expected = esteq.ols("y ~ lag(x, time=t)", shuffled(frame)), esteq.ols("y ~ before", frame)
    assert_allclose(fit.params, expected.params)
    # Rows four periods apart do not make that the step.
    assert_allclose(fit.predict(frame.iloc[[3, 4, 8, 12]]).params, expected.predict(frame[4:5]).params)
    panel = PANEL.assign(year=np.tile(np.asarray(CLOCKS[clock][9:15]), 20))
    if clock != "19901":  # six such numbers could be counts
        assert esteq.ols(BY_FIRM, panel).nobs == 100


@pytest.mark.parametrize("frame", [PANEL, PANEL.sort_values("year")])
def test_effects_and_repeated_times_show_that_there_are_units(frame):
    frame = frame.assign(year=frame.year - 2000)
    with pytest.raises(InputError, match="from one level of the effects into another"):
        esteq.ols("y ~ I(x.diff()) | firm + year", frame)
    with pytest.raises(InputError, match="times repeat"):
        esteq.ols("y ~ I(x.diff())", frame, cov=esteq.cov.DriscollKraay("year"))
    assert esteq.ols("y ~ lag(x) | month", SERIES.assign(month=np.arange(120) % 12)).nobs == 119


@pytest.mark.parametrize("rho", [0.8, -0.5])
def test_autocorrelated_errors_start_again_in_each_cluster(rho):
    frame = PANEL.assign(x=PANEL.x.mask(PANEL.index % 17 == 0))
    within = rho ** abs(np.arange(6)[:, None] - np.arange(6))
    expected = esteq.ols("y ~ x", frame, sigma=np.kron(np.eye(20), within), cluster="firm")
    fit = esteq.ols("y ~ x", frame, ar1=rho, cluster="firm")
    assert_allclose([fit.params, fit.se], [expected.params, expected.se])
    with pytest.raises(InputError, match="sort the rows"):
        esteq.ols("y ~ x", frame.sort_values("year"), ar1=rho, cluster="firm")
    with pytest.raises(esteq.CovarianceError, match="one series"):
        esteq.ols("y ~ x", frame.drop(columns="year"), ar1=rho).with_cov(cluster="firm")


def test_variances_and_new_strata_in_another_order_are_refused():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.random(40), "x": rng.normal(size=40), "g": [1, 2] * 20, "event": 1})
    with pytest.raises(esteq.InputError, match="indexes"):
        esteq.ols("y ~ x", frame, sigma=frame.g[::-1])
    fit = esteq.cox("Surv(y, event) ~ x", frame, strata=frame.g)
    with pytest.raises(esteq.InputError, match="indexes"):
        fit.predict(frame, times=0.5, strata=frame.g[::-1])


@pytest.mark.parametrize("cov", [HAC(lags=3), Bootstrap(9, block=5, seed=1)], ids=repr)
def test_a_covariance_in_time_refuses_rows_that_are_seen_to_be_out_of_order(cov):
    with pytest.raises(InputError, match=r"not in the order of 'day'.*time="):
        esteq.ols("y ~ x", shuffled(SERIES.assign(day=DAYS)).reset_index(drop=True), cov=cov)
    with pytest.raises(InputError, match="not in the order of the index"):
        esteq.fit(lambda y, mean: y - mean, shuffled(SERIES.y.set_axis(DAYS)), init=0, cov=cov)


@pytest.mark.parametrize("years", [1900 + np.arange(120), 2000 + np.arange(120) / 12, DAYS.astype(str)])
def test_hac_sees_years_out_of_order(years):
    with pytest.raises(InputError, match="not in the order of 'when'"):
        esteq.ols("y ~ x", shuffled(SERIES.assign(when=years)), cov=HAC(lags=3))


@pytest.mark.parametrize(
    "frame",
    [
        SERIES,
        SERIES.assign(day=DAYS),
        SERIES.set_axis(DAYS),
        SERIES.set_axis(np.arange(120) % 50),
        SERIES.assign(rank=SERIES.x.rank(), price=2000 + SERIES.x, wave=SERIES.x * 1j),
        pl.from_pandas(SERIES).with_columns(both=pl.struct("x", "y")),
    ],
)
def test_hac_takes_rows_that_no_date_contradicts_in_either_direction(frame):
    expected = esteq.ols("y ~ x", shuffled(SERIES.assign(day=DAYS)), cov=HAC(lags=3, time="day")).se
    for rows in frame, frame[::-1]:
        assert_allclose(esteq.ols("y ~ x", rows, cov=HAC(lags=3)).se, expected)


@pytest.mark.parametrize(
    "frame", [PANEL, PANEL.set_index(["firm", "year"]), pl.DataFrame(PANEL.to_dict("list"))]
)
@pytest.mark.parametrize("formula", [BARE, "y ~ C(firm) + lag(x, 3)", "y.diff() ~ x.diff()"])
def test_years_that_begin_again_show_a_panel(frame, formula):
    with pytest.raises(InputError, match="begins again"):
        esteq.ols(formula, frame)


def test_a_panel_is_one_series_only_if_the_user_says_so():
    with pytest.raises(InputError, match="begins again"):
        esteq.ols("y ~ x", PANEL, ar1=0.5)
    assert esteq.ols("y ~ lag(x, by=None, time=None)", PANEL).nobs == 119
    months = SERIES.assign(year=2000 + np.arange(120) // 12, month=np.arange(120) % 12 + 1)
    assert esteq.ols(BARE, months).nobs == 119


@pytest.mark.parametrize(
    "times", [np.arange(1900, 2020), pd.date_range("2000-01-01", periods=120, freq="QS")]
)
def test_one_series_may_not_skip_a_year_or_a_quarter(times):
    whole = SERIES.assign(time=times)
    assert esteq.ols(BARE, whole).nobs == 119
    with pytest.raises(InputError, match="skips"):
        esteq.ols(BARE, whole.drop(index=50))
    with pytest.raises(InputError, match="skips"):
        esteq.ols(BARE, whole.assign(trend=range(120)).drop(index=50))
    assert esteq.ols(BARE, SERIES.assign(time=DAYS).drop(index=50)).nobs == 118  # a holiday


def test_other_columns_of_one_series_do_not_make_it_a_panel():
    level = np.linspace(1900, 2095, 120) - 9 * (np.arange(120) == 50)
    clock = pd.to_datetime([f"{hour % 24}:00" for hour in range(120)], format="%H:%M")
    assert esteq.ols(BARE, SERIES.assign(level=level, clock=clock)).nobs == 119


def test_hac_refuses_a_shuffled_frame_unless_a_column_shows_it_sorted():
    with pytest.raises(InputError, match="order of 't'"):
        esteq.ols("y ~ x", shuffled(SERIES.assign(t=range(120))), cov=HAC(3))
    assert esteq.ols("y ~ x", shuffled(SERIES).assign(t=range(120)), cov=HAC(3)).nobs == 120
    assert esteq.ols("y ~ x", shuffled(SERIES), cov=HAC(3)).nobs == 120  # its dates may have been left out


def test_a_long_panel_begins_again_too():
    months = np.tile(pd.date_range("1950-01-01", periods=600, freq="MS"), 3)
    frame = pd.DataFrame(rng.normal(size=(1800, 2)), columns=["y", "x"]).assign(month=months)
    with pytest.raises(InputError, match="begins again"):
        esteq.ols("y ~ I(x.diff())", frame)
