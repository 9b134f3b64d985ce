"""A survey's resamples keep its finite-population correction."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq.cov import Bootstrap, Jackknife, Survey

DRAWN, POPULATION = np.array([4, 6, 5, 1]), np.array([5, 20, 8, 1])  # the last stratum is certain


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    stratum = np.repeat(np.arange(4), 3 * DRAWN)
    d = pd.DataFrame({"stratum": stratum, "psu": np.arange(len(stratum)) // 3, "N": POPULATION[stratum]})
    d = d.assign(w=(POPULATION / DRAWN)[stratum], x=rng.normal(size=len(d)), row=d.index, rows=3)
    return d.assign(y=d.x + stratum + rng.normal(size=len(d))).sample(frac=1, random_state=1)


def stratified_error(d):
    """Cochran's formula for a mean over PSUs of equal size."""
    spread = d.groupby(["stratum", "psu"]).y.mean().groupby("stratum").var().fillna(0)
    share = POPULATION / POPULATION.sum()
    return np.sqrt((share**2 * (1 - DRAWN / POPULATION) * spread / DRAWN).sum())


@pytest.mark.parametrize(("cov", "rtol"), [(Jackknife(), 1e-8), (Bootstrap(4000, seed=1), 0.04)])
def test_a_stratified_mean_has_its_textbook_error(frame, cov, rtol):
    fit = esteq.ols("y ~ 1", frame, weights="w", cov=Survey("stratum", "psu", "N")).with_cov(cov)
    assert_allclose(fit.se, stratified_error(frame), rtol)
    assert "with fpc" in str(fit)
    again = pickle.loads(pickle.dumps(fit)).with_cov(Jackknife())
    assert_allclose(again.se, stratified_error(frame), 1e-8)


@pytest.mark.parametrize("fpc", [96, 0.5])
def test_a_simple_random_sample_needs_no_strata(frame, fpc):
    fit = esteq.ols("y ~ 1", frame, cov=Survey(fpc=fpc)).with_cov(Jackknife())
    assert_allclose(fit.se, frame.y.sem() * np.sqrt(0.5))


def test_a_stack_keeps_the_correction(frame):
    design = Survey("stratum", "psu", "N")
    fits = {name: esteq.ols(f"{name} ~ 1", frame, weights="w", cov=design) for name in "yx"}
    assert_allclose(esteq.stack(fits).with_cov(Jackknife()).se[0], stratified_error(frame), 1e-8)


def test_several_stages_are_resampled_with_replacement(frame):
    d = frame.query("stratum < 3")
    staged = esteq.ols("y ~ x", d, weights="w", cov=Survey("stratum", ["psu", "row"], ["N", "rows"]))
    plain = staged.with_cov(Survey("stratum", "psu"))
    assert_allclose(staged.with_cov(Jackknife()).se, plain.with_cov(Jackknife()).se)
    assert "without regard to fpc" in str(staged.with_cov(Jackknife()))


def test_the_copies_of_dropped_rows_are_not_taken_for_one_each():
    import dask.dataframe as dd

    table = pd.DataFrame({"y": [0, 1, np.nan, np.nan], "f": [30, 20, 500, 250], "N": 1000})
    design = Survey(fpc="N")
    for data in table, dd.from_pandas(table, 2):
        with pytest.raises(esteq.CovarianceError, match="weight zero"):
            esteq.ols("y ~ 1", data, freq="f", cov=design)
    fit = esteq.ols("y ~ 1", table.fillna(0), freq="f", weights=table.y.notna(), cov=design)
    assert_allclose(fit.se, esteq.ols("y ~ 1", table.loc[table.index.repeat(table.f)], cov=design).se)
