"""What the tests of Dask data share."""

from itertools import pairwise

import dask
import dask.dataframe as dd
from numpy.testing import assert_allclose
from scipy.special import expit

EDGES = (0, 10, 10, 11, 900, 2500, 2503, 3900, 4000)
COLUMNS = ["one", "x", "u"]


def cut(frame, edges=EDGES):
    """A Dask frame with unequal partitions, one empty and one of a single row."""
    return dd.from_delayed([dask.delayed(frame.iloc[a:b]) for a, b in pairwise(edges)], meta=frame.iloc[:0])


def logistic(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


def same(ours, memory, rtol=1e-8):
    assert ours.passes and memory.passes is None
    assert (ours.names, ours.nobs) == (memory.names, memory.nobs)
    assert_allclose(ours.params, memory.params, rtol, 1e-12)
    assert_allclose(ours.se, memory.se, rtol)
    assert_allclose(ours.conf_int(), memory.conf_int(), 10 * rtol, 1e-10)
