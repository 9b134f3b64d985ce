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
