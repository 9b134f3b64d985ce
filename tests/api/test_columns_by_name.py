"""Options may name a column of a frame that psi is given."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq.cov import Cluster, Jackknife, Survey

rng, rows = np.random.default_rng(0), np.arange(60)
DATA = {
    "y": rng.normal(size=60),
    "w": rng.uniform(1, 2, 60),
    "k": rows % 3 + 1,
    "id": rows // 4,
    "t": rows % 4,
}


def psi(d, mean):
    return d["y"] - mean


def options(column):
    return [
        {"cluster": column("id"), "weights": column("w")},
        {"cluster": [column("id"), column("t")], "freq": column("k")},
        {"cov": Cluster(column("id"), kind="CR0")},
        {"cov": Survey(column("t"), DATA["id"])},
    ]


def on_dask(data):
    return pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame(data), npartitions=2)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table, on_dask])
def test_a_name_is_its_column(frame):
    for named, given in zip(options(str), options(DATA.get), strict=True):
        expected = esteq.fit(psi, DATA, init=0, **given)
        assert_allclose(esteq.fit(psi, frame(DATA), init=0, **named).se, expected.se)


def test_with_cov_and_pickles_keep_the_column():
    fit = esteq.mle(lambda d, m: -(psi(d, m) ** 2), pd.DataFrame(DATA), init=0, weights="w").with_cov(
        cluster="id"
    )
    expected = esteq.fit(psi, DATA, init=0, weights=DATA["w"], cov=Jackknife(DATA["id"]))
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_cov(Jackknife()).se, expected.se)


def test_an_unknown_or_ambiguous_name():
    with pytest.raises(esteq.InputError, match="Did you mean 'id'"):
        esteq.fit(psi, DATA, init=0, cluster="ID")
    with pytest.raises(esteq.InputError, match="More than one"):
        esteq.fit(lambda d, e, m: psi(d, m), DATA, dict(DATA), init=0, cluster="id")
