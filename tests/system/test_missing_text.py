"""Missing text and dates that psi compares."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import esteq

LEVELS = ["low", "high", None, "low", "low", "high", "low", None, "high", "low"] * 3
SEEN = pd.Series(LEVELS).notna().to_numpy()
HIGH = np.array(LEVELS) == "high"
FRAMES = {
    "object": pd.DataFrame({"bp": LEVELS}, dtype=object),
    "string": pd.DataFrame({"bp": LEVELS}, dtype="string"),
    "category": pd.DataFrame({"bp": pd.Categorical(LEVELS, ["low", "high"], ordered=True)}),
    "polars": pl.DataFrame({"bp": LEVELS}),
}
PANDAS = ["object", "string", "category"]


def share(flag, frame, **options):
    return esteq.fit(lambda df, p: flag(df["bp"]) - p, frame, init=0.5, **options).params[0]


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize(
    "flag", [lambda s: s == "high", lambda s: s != "low", lambda s: np.isin(s, ["high"])]
)
def test_a_compared_gap_is_refused(kind, flag):
    with pytest.raises(esteq.InputError, match=r"df\['bp'\] is missing in row 2"):
        share(flag, FRAMES[kind])


@pytest.mark.parametrize("flag", [lambda s: s > "low", lambda s: s.isin(["high"]), lambda s: s.eq("high")])
def test_so_it_is_by_order_and_by_pandas_methods(flag):
    with pytest.raises(esteq.InputError, match="is missing in row 2"):
        share(flag, FRAMES["category"])


def test_a_compared_missing_date_is_refused():
    day = pd.Series(pd.date_range("2020-01-01", periods=30)).where(SEEN)
    with pytest.raises(esteq.InputError, match="day is missing in row 2"):
        esteq.fit(lambda day, p: (day > "2020-01-10") - p, day, init=0.5)


@pytest.mark.parametrize("kind", PANDAS)
@pytest.mark.parametrize(
    "flag",
    [
        lambda s: s.fillna("low") == "high",
        lambda s: (s == "high").fillna(False),
        lambda s: s.notna() & (s == "high"),
        lambda s: np.where(pd.isna(s), 0, s == "high"),
    ],
)
def test_a_gap_that_psi_fills_is_kept(kind, flag):
    assert share(flag, FRAMES[kind]) == pytest.approx(HIGH.mean())


def test_polars_fills_its_answers_too():
    assert share(lambda s: (s == "high").fill_null(False), FRAMES["polars"]) == pytest.approx(HIGH.mean())


@pytest.mark.parametrize("kind", FRAMES)
def test_a_gap_in_a_row_that_does_not_count_is_kept(kind):
    assert share(lambda s: s == "high", FRAMES[kind], weights=1.0 * SEEN) == pytest.approx(HIGH[SEEN].mean())


def test_a_row_that_is_in_neither_group_leaves_itself_out():
    frame = FRAMES["object"].assign(y=np.arange(30.0))
    fit = esteq.fit(
        lambda df, m: ((df.bp == "low") * (df.y - m[0]), (df.bp == "high") * (df.y - m[1])),
        frame,
        init=[0, 0],
    )
    assert fit.params == pytest.approx(frame.groupby("bp").y.mean()[["low", "high"]].to_numpy())


@pytest.mark.parametrize("fill", [False, True])
def test_nullable_text_has_answers_to_fill(fill):
    expected = pytest.approx(np.where(SEEN, HIGH, fill).mean())
    assert share(lambda s: (s != "low").fillna(fill).astype(float), FRAMES["string"]) == expected
    assert share(lambda s: (s != "low").fill_null(fill), FRAMES["polars"]) == expected
    assert share(lambda s: (s == "high").astype(float).fillna(float(fill)), FRAMES["string"]) == expected


@pytest.mark.parametrize("flag", [lambda s: ~s.isin([None]), lambda s: s.eq(s)])
def test_asking_for_gaps_is_no_comparison(flag):
    assert share(flag, FRAMES["object"]) == pytest.approx(SEEN.mean())


def test_a_gap_in_another_column_is_not_blamed():
    frame = pd.DataFrame({"bp": np.where(HIGH, "high", "low"), "note": [None] + ["x"] * 29}, dtype=object)
    assert share(lambda s: s == "high", frame) == pytest.approx(HIGH.mean())


def test_a_contrast_without_data_puts_no_row_in_a_group():
    frame = FRAMES["object"].assign(y=np.arange(30.0))

    def psi(df, m):
        return (df.bp == "low") * (df.y - m[0]), (df.bp == "high") * (df.y - m[1]), m[0] / m[1] - m[2]

    means = frame.groupby("bp").y.mean()
    assert esteq.fit(psi, frame, init=[1, 1, 1]).params[2] == pytest.approx(means["low"] / means["high"])


def test_a_compared_gap_is_refused_on_dask():
    dd = pytest.importorskip("dask.dataframe")
    with pytest.raises(esteq.InputError, match="is missing in row"):
        share(lambda s: s == "high", dd.from_pandas(FRAMES["object"], 2))


def test_filling_one_column_does_not_excuse_another():
    frame = FRAMES["object"].assign(other=FRAMES["string"].bp.shift())
    with pytest.raises(esteq.InputError, match=r"df\['bp'\] is missing"):
        esteq.fit(lambda df, p: 1.0 * (df.bp == "high") + df.other.isna() - p, frame, init=0.5)


def test_a_nullable_series_has_answers_to_fill():
    fit = esteq.fit(lambda s, p: (s == "high").fill_null(True) - p, FRAMES["polars"]["bp"], init=0.5)
    assert fit.params == pytest.approx((HIGH | ~SEEN).mean())


def test_cells_may_hold_arrays():
    frame = pd.DataFrame({"y": [np.arange(1.0 + k % 4) for k in range(12)]})
    fit = esteq.fit(lambda df, m: np.array([y.mean() for y in df["y"]]) - m, frame, init=0.0)
    assert fit.params == pytest.approx(0.75)
