"""Dask frames mean inside psi what pandas' do, or are refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

dd = pytest.importorskip("dask.dataframe")

rng, n = np.random.default_rng(0), 90
FRAME = pd.DataFrame(
    {
        "y": rng.normal(size=n),
        "x": rng.normal(size=n),
        "v": rng.choice([0.1, 0.3, 0.5], n).astype(np.float32),
        "level": pd.Categorical(
            rng.choice(["low", "medium", "high"], n), ["low", "medium", "high"], ordered=True
        ),
        "date": pd.date_range("2021-01-01", periods=n, freq="h", tz="America/New_York"),
    }
)
RECORDED = {
    "single precision": lambda d: d["v"] <= 0.3,
    "a category": lambda d: d["level"] == "low",
    "a variance along the row": lambda d: d[["x", "y"]].std(axis=1),
    "a column's variance": lambda d: d["x"].var(),
    "a mean in a mask": lambda d: d.loc[d["level"] == "low", "x"].mean(),
    "NumPy beside a method": lambda d: (d["x"] - d["x"].mean()) / np.std(d["x"]),
    "a changed copy": lambda d: d[["x", "y"]].assign(x=1)["x"],
    "ordered categories": lambda d: d["level"] >= "medium",
    "a date": lambda d: d["date"] > "2021-01-02",
    "a clip": lambda d: d["x"].clip(lower=0),
}
OTHERS = {
    "a method of pandas": lambda d: d["x"].between(0, 1),
    "an accessor": lambda d: d["level"].cat.codes,
}


def fits(term):
    for data in (FRAME, dd.from_pandas(FRAME, npartitions=3)):
        yield esteq.fit(lambda d, mean: d["y"] * term(d) - mean, data, init=0)


@pytest.mark.parametrize("name", RECORDED)
def test_the_meaning_is_that_of_pandas(name):
    in_memory, lazy = fits(RECORDED[name])
    assert_allclose(lazy.params, (FRAME["y"] * RECORDED[name](FRAME)).mean())
    assert_allclose(lazy.se, in_memory.se)


@pytest.mark.parametrize("name", OTHERS)
def test_what_needs_pandas_itself_is_refused(name):
    with pytest.raises(esteq.PsiError, match="partition"):
        list(fits(OTHERS[name]))
