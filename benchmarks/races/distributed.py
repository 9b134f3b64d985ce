"""Logistic regression on data in the memory of Dask's workers, against our own fit in memory and dask-glm."""

import os

import dask.array as da
import numpy as np
from harness import Peer, Race, design
from scipy.special import expit

import esteq

WORKERS = min(os.cpu_count() or 1, 8)


def psi(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


def race(client, n, p):
    from dask_glm.algorithms import newton
    from dask_glm.families import Logistic

    rng = np.random.default_rng(0)
    X = design(rng, n, p)
    y = (rng.random(n) < expit(X @ np.linspace(-0.4, 0.4, p))).astype(float)

    def held(array):
        pieces = np.array_split(array, 2 * WORKERS)
        futures = [
            client.scatter(piece, workers=address)
            for piece, address in zip(pieces, 2 * addresses, strict=True)
        ]
        return da.concatenate(
            [da.from_delayed(f, x.shape, x.dtype) for f, x in zip(futures, pieces, strict=True)]
        )

    addresses = list(client.nthreads())
    lazy = client.persist([held(y), held(X)])

    def fit(*data):
        result = esteq.fit(psi, *data, init=np.zeros(p))
        return result.params, result.se

    peers = [
        Peer("esteq in memory", lambda: fit(y, X), target=1 / 1.5),
        Peer("dask-glm, estimates alone", lambda: (newton(*lazy[::-1], family=Logistic, tol=1e-6),)),
    ]
    return Race(f"Logistic on {WORKERS} Dask workers, {n:,} × {p}", lambda: fit(*lazy), peers)


def races():
    from dask.distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield race(client, 10_000_000, 10)
        yield race(client, 4_000_000, 40)
