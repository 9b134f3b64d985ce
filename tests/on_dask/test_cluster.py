"""On worker processes, where everything that a task needs must travel."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from by_partition import COLUMNS, cut, same
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq.cov import Cluster, Survey
from esteq.dask import first_pass
from esteq.dask.jobs import Job
from esteq.errors import InputError


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("workers"))}),
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def psi(y, X, beta):
    """The workers cannot import this module."""
    return X * (y - expit(X @ beta))[:, None] - 20 * beta / len(y)


class Mean:
    def __call__(self, y, mean):
        return y - mean


def logit(d, **options):
    return esteq.fit(psi, d["y"], d[COLUMNS], init=np.zeros(3), **options)


def test_psi_and_covariances(client, frame):
    data = cut(frame).persist()
    ours, memory = (logit(d, weights=d["w"], cluster=d["name"]) for d in (data, frame))
    same(ours, memory)
    for cov in (lambda d: "HC3", lambda d: Cluster(d["firm"], d["year"]), lambda d: Survey(d["stratum"])):
        same(ours.with_cov(cov(data)), memory.with_cov(cov(frame)))
    assert_allclose(ours.influence.compute(), memory.influence, 1e-7, 1e-10)
    with pytest.raises(InputError, match="partition 3: weights has a negative value"):
        logit(data, weights=data["x"].where(data["firm"] == 7, 1).where(data["y"] == 0, 1))


def test_a_cluster_shuffles_in_a_fixed_order(client, frame):
    shuffled = cut(frame, (0, 900, 2500, 4000)).shuffle("year")
    ours = esteq.ols(shuffled["wage"].values, shuffled[COLUMNS].values)
    same(ours, esteq.ols(frame["wage"].values, frame[COLUMNS].values))


def test_a_class_that_the_workers_lack_is_an_error_not_a_hang(client, frame):
    with pytest.raises(InputError, match="upload_file"):
        esteq.fit(Mean(), cut(frame)["x"], init=0)


def test_likelihoods_moments_and_models(client, frame):
    calls = [
        lambda d: esteq.mle(lambda y, t: y * t - np.exp(t), d["visits"], init=0),
        lambda d: esteq.gmm(lambda y, x, m: (y - m, x * (y - m)), d["u"], d["x"], init=1, cluster=d["firm"]),
        lambda d: esteq.ols("wage ~ scale(x) + g", d, cov="model"),
        lambda d: esteq.robust("wage ~ x", d),
        lambda d: esteq.iv("wage ~ x | z1 + z2", d),
        lambda d: esteq.glm("u ~ x + g", d, family="gamma", cov="model"),
    ]
    for call in calls:
        ours, memory = call(cut(frame, (0, 1500, 1500, 4000))), call(frame)
        same(ours, memory)
    assert_allclose(ours.deviance, memory.deviance)
    assert_allclose(ours.predict(cut(frame)).se.compute(), memory.predict().se, 1e-8)


def test_clustered_logistic_from_parquet_in_five_passes(client, tmp_path, monkeypatch):
    monkeypatch.setattr(first_pass, "SAMPLE_ROWS", 100_000)
    rng, n = np.random.default_rng(0), 600_000
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc")).assign(site=rng.integers(500, size=n))
    frame["y"] = rng.random(n) < expit(frame["a"] - 0.5 * frame["b"] + np.sin(frame["site"]))
    frame = frame.sort_values("y", ignore_index=True)
    cut(frame, (0, 1000, *range(100_000, n + 1, 50_000))).to_parquet(
        tmp_path, compute_kwargs={"scheduler": "sync"}
    )
    ours, memory = (
        esteq.glm("y ~ a + b + c", d, family="binomial", cluster="site")
        for d in (dd.read_parquet(tmp_path), frame)
    )
    same(ours, memory)
    assert ours.passes <= 5


def test_a_wide_design_that_the_workers_hold(client):
    X = da.random.default_rng(0).standard_normal((600_000, 20), chunks=(150_000, 20)).persist()
    y = (da.random.default_rng(1).random(600_000, chunks=150_000) < 1 / (1 + np.exp(X[:, 0]))).persist()
    ours = esteq.glm(y, X, family="binomial")
    assert ours._root.system.data.cost(0) < X.size  # so it takes fewer Jacobians
    same(ours, esteq.glm(*dask.compute(y, X), family="binomial"))


def test_a_worker_stops_in_mid_fit(client, frame, tmp_path):
    def read(part):
        """The second time that the last partition is read, its worker says who it is and hangs."""
        if len(part) and part.index[-1] == 3999:
            with open(tmp_path / "readers", "a") as log:
                print(os.getpid(), file=log)
            if len((tmp_path / "readers").read_text().split()) == 2:
                time.sleep(60)
        return part

    def stop_it():
        for _ in range(600):
            if len(readers := (tmp_path / "readers").read_text().split()) >= 2:
                assert int(readers[1]) in workers
                return os.kill(int(readers[1]), getattr(signal, "SIGKILL", signal.SIGTERM))
            time.sleep(0.05)

    (tmp_path / "readers").touch()
    workers = set(client.run(os.getpid).values())
    data = cut(frame).map_partitions(read, meta=frame.iloc[:0])
    with ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(stop_it)
        ours = esteq.glm("y ~ x + g", data, family="binomial", cluster="name")
        stopped.result()
    assert workers - set(client.run(os.getpid).values())
    same(ours, esteq.glm("y ~ x + g", frame, family="binomial", cluster="name"))


@pytest.mark.usefixtures("in_process")
def test_tasks_carry_no_data(frame, monkeypatch):
    sizes, start = [], Job.__init__

    def measured(job, function):
        start(job, function)
        sizes.append(len(pickle.dumps(job)))

    monkeypatch.setattr(first_pass, "SAMPLE_ROWS", 100_000)
    monkeypatch.setattr(Job, "__init__", measured)
    fit = esteq.glm("u ~ x + g", cut(frame), family="gamma", cluster=frame["firm"], weights=frame["w"])
    fit.with_cov("HC3").with_cov("model").predict(cut(frame)).se.compute()
    logit(cut(frame), cov="HC3", weights=frame["w"].to_numpy()).scores.compute()
    assert max(sizes) < 8 * len(frame)  # less than one column


def test_import_does_not_load_dask():
    code = (
        "import sys, esteq; esteq.fit(lambda y, m: y - m, [1, 2, 4], init=0); sys.exit('dask' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
