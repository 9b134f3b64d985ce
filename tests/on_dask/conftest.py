import dask
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from esteq.dask import first_pass


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    """So that an answer taken from the sample cannot pass for that of all the rows."""
    monkeypatch.setattr(first_pass, "SAMPLE_ROWS", 600)


@pytest.fixture
def in_process():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="session")
def frame():
    """Sorted by outcome, with clusters that span partitions and a category that only the last rows have."""
    rng, n = np.random.default_rng(0), 4000
    firm, z = rng.integers(60, size=n), rng.normal(size=(n, 2))
    shock = rng.normal(size=60)[firm]
    x = z @ [0.7, 0.4] + 0.5 * shock + rng.normal(size=n)
    data = pd.DataFrame(
        {
            "one": 1.0,
            "x": x,
            "u": rng.uniform(1, 3, n),
            "z1": z[:, 0],
            "z2": z[:, 1],
            "y": (rng.random(n) < expit(0.6 * x + shock - 0.3)).astype(int),
            "wage": 1 + x + shock + rng.standard_t(5, n) * (1 + abs(z[:, 0])),
            "visits": rng.negative_binomial(3, 3 / (3 + np.exp(0.3 * x))),
            "firm": firm,
            "name": [f"firm {i}" for i in firm],
            "year": rng.integers(2000, 2012, n),
            "stratum": firm % 5,
            "g": rng.choice(["b", "c", "d"], n),
            "w": rng.uniform(0.5, 2, n) * (rng.random(n) > 0.1),
            "f": rng.integers(4, size=n),
        }
    ).sort_values("y", kind="stable", ignore_index=True)
    data.loc[n - 40 :, "g"] = "a"
    data.loc[n - 15 :, "y"] = 0
    data.loc[:9, ["w", "f"]] = 0  # the whole first partition
    return data
