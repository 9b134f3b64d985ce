"""Columns stay with their own rows, whatever Dask does to make them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from by_partition import COLUMNS, cut, same
from numpy.testing import assert_allclose

import esteq
from esteq.dask.pieces import shuffles
from esteq.errors import InputError

pytestmark = pytest.mark.usefixtures("in_process")
EDGES = (0, 900, 2500, 4000)
YEARS = pd.DataFrame({"year": range(2000, 2012), "prices": np.arange(12.0)})
SHUFFLES = {
    "merge": lambda d: d.merge(dd.from_pandas(YEARS, npartitions=3), on="year"),
    "set_index": lambda d: d.set_index("year"),
    "sort_values": lambda d: d.sort_values("year", ignore_index=True),
}


def on_columns(d):
    return esteq.ols(d["wage"], d[COLUMNS], weights=d["w"], cluster=d["firm"])


def by_formula(d):
    return esteq.ols("wage ~ x", d, cluster="firm")


@pytest.mark.parametrize("how", SHUFFLES)
@pytest.mark.parametrize("call", [on_columns, by_formula])
def test_columns_of_a_shuffled_frame(frame, how, call):
    shuffled = SHUFFLES[how](cut(frame, EDGES))
    assert shuffles([shuffled])  # they are known by the names of Dask's keys
    same(call(shuffled), call(frame))


def test_columns_in_memory_that_have_no_index(frame):
    def call(d):
        return esteq.ols(
            d["wage"], d[COLUMNS], weights=frame["w"].array, cluster=pd.Categorical(frame["firm"])
        )

    same(call(cut(frame, EDGES)), call(frame))


def test_a_shuffled_frame_is_not_paired_by_position(frame):
    shuffled = cut(frame, EDGES).shuffle("year")
    with pytest.raises(InputError, match="'y' and 'X' cannot be paired"):
        esteq.ols(shuffled["wage"].values, shuffled[COLUMNS].values)
    fit = esteq.ols("wage ~ x", shuffled)
    with pytest.raises(InputError, match="cannot be paired"):
        fit.with_cov(cluster=frame["firm"].to_numpy())
    with pytest.raises(InputError, match="could not be matched to its row"):
        fit.residuals  # noqa: B018
    assert_allclose(fit.r2, esteq.ols("wage ~ x", frame).r2)
    held = shuffled.persist()
    assert_allclose(esteq.ols("wage ~ x", held).residuals, esteq.ols("wage ~ x", held.compute()).residuals)


def test_a_record_that_differs_from_psi_in_one_row(frame):
    def psi(y, mean):
        return (np.minimum(y, 1e3) if type(y) is np.ndarray else y) - mean

    wage = cut(frame.assign(wage=frame["wage"].mask(frame.index == 2001, 1e4)))["wage"]
    with pytest.raises(esteq.PsiError, match="computes something else"):
        esteq.fit(psi, wage.values, init=0)


def test_columns_of_one_frame_are_read_once(frame):
    reads = []
    data = cut(frame, EDGES).map_partitions(lambda part: reads.append(len(part)) or part, meta=frame.iloc[:0])
    assert on_columns(data).passes * len(frame) == sum(reads)


def test_an_index_as_labels_and_a_lazy_statistic(frame):
    def call(d):
        return esteq.fit(lambda y, c, m: y - c - m, d["wage"], d["x"].mean(), init=0, cluster=d.index)

    indexed = frame.set_index("firm")
    same(call(cut(indexed)), call(indexed))


def test_files_rewritten_since_the_fit(frame, tmp_path):
    cut(frame, EDGES).to_parquet(tmp_path)
    data = dd.read_parquet(tmp_path)
    linear, poisson = esteq.ols("wage ~ x", data), esteq.glm("visits ~ x", data, family="poisson")
    curve = esteq.nls(lambda x, t: t * x, data["wage"], data["x"], init=1)
    cut(frame.assign(x=frame["x"].to_numpy()[::-1]), EDGES).to_parquet(tmp_path)
    for call in (
        lambda: linear.r2,
        lambda: poisson.deviance,
        poisson.average_prediction,
        linear.residuals.compute,
        poisson.predict().se.compute,
        lambda: curve.fitted.compute(),
    ):
        with pytest.raises(InputError, match="changed since the fit"):
            call()


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_tied_rows_on_a_cluster_are_not_paired_by_position(frame, method):
    from distributed import Client

    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with Client(processes=False, n_workers=1, threads_per_worker=2, **local):
        ordered = dd.from_pandas(frame, npartitions=3).sort_values("year", shuffle_method=method)
        with pytest.raises(InputError, match="cannot be paired"):
            esteq.ols(ordered["wage"], ordered.compute()[COLUMNS].to_numpy())
        same(esteq.ols(ordered["wage"], ordered[COLUMNS]), esteq.ols(frame["wage"], frame[COLUMNS]))
        held = ordered.persist()
        same(esteq.ols(held["wage"], held.compute()[COLUMNS]), esteq.ols(frame["wage"], frame[COLUMNS]))
