"""What is computed from a null is null, as polars and pandas' nullable types have it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import esteq

A, B = np.random.default_rng(0).integers(10, size=(2, 60)).astype(float)
A[::4] = B[::7] = np.nan
SEEN = ~np.isnan(A - B)
POLARS = pl.DataFrame({"a": A, "b": B}, nan_to_null=True)


def test_a_difference_of_polars_columns_has_their_nulls():
    share = esteq.fit(lambda d, p: (d["a"] - d["b"]).is_null().cast(pl.Float64) - p, POLARS, init=0.5)
    assert share.params == pytest.approx(1 - SEEN.mean())
    change = esteq.fit(lambda d, m: (d["a"] - d["b"] - m).fill_null(0), POLARS, init=0)
    assert change.params == pytest.approx(np.nanmean(A - B))
    assert change.se == pytest.approx(np.nanstd(A - B) / np.sqrt(SEEN.sum()))


@pytest.mark.parametrize("dtype", ["Int64", "Float64"])
def test_a_comparison_of_a_nullable_column_has_its_nulls(dtype):
    def psi(d, p):
        high = d.a > 4
        return high.notna().astype(float) * (high.fillna(False).astype(float) - p)

    fit = esteq.fit(psi, pd.DataFrame({"a": A}).astype(dtype), init=0.5)
    assert fit.params == pytest.approx((A[~np.isnan(A)] > 4).mean())


def test_a_psi_written_for_nan_still_sees_nan():
    fit = esteq.fit(lambda a, p: np.where(a != a, 1.0, 0) - p, POLARS["a"], init=0.5)
    assert fit.params == pytest.approx(np.isnan(A).mean())
    frame = pd.DataFrame({"a": A, "b": B}).astype("Int64")
    fit = esteq.fit(lambda d, m: np.nan_to_num(d.to_numpy() - m), frame, init=[0, 0])
    assert fit.params == pytest.approx(np.nanmean([A, B], axis=1))
