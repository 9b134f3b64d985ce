"""An estimate is pooled with its fit's degrees of freedom, however it was selected, joined or stored."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

_RNG = np.random.default_rng(0)
_FRAME = pd.DataFrame(_RNG.normal(size=(16, 3)), columns=["y", "x", "a"])
IMPUTED = [_FRAME.assign(x=_FRAME.x + (_FRAME.index < 3) * _RNG.normal(size=16)) for _ in range(8)]


def stored(estimate):
    return pickle.loads(pickle.dumps(estimate))


def alone(d):
    return esteq.ols("y ~ x + a", d)


def stacked(d):
    return esteq.stack({"m": alone(d), "other": esteq.ols("y ~ 1", d, subset=d.index < 6)})


def second_step(d):
    return esteq.fit(lambda d, t: t["m"][2] - t["a"] + 0 * d.y, d, init={"a": 0}, given={"m": alone(d)})


WAYS = [
    lambda d: stored(alone(d)["a"]),
    lambda d: stored(alone(d)[:])["a"],
    lambda d: stored(stored(alone(d))["a"]),
    lambda d: stacked(d)["m.a"],
    lambda d: stored(stacked(d))["m.a"],
    second_step,
]


@pytest.mark.parametrize("way", WAYS)
def test_barnard_and_rubins_degrees_of_freedom(way):
    fits = [alone(d)["a"] for d in IMPUTED]
    between = (1 + 1 / 8) * np.var([fit.params for fit in fits], ddof=1)
    share = between / (between + np.mean([fit.se**2 for fit in fits]))
    expected = 1 / (share**2 / 7 + 1 / (14 / 16 * 13 * (1 - share)))
    assert_allclose(esteq.pool(map(way, IMPUTED)).df, expected)
