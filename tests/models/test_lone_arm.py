"""Horvitz and Thompson's mean of an arm that has only one unit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

df = pd.DataFrame({"y": np.random.default_rng(0).normal(1, size=200), "g": np.arange(200) // 10})


def ipw(treated, **options):
    frame = df.assign(a=treated * 1, half=df.g // 10)
    return esteq.ate("y ~ 1", frame, treatment="a", propensity=0.1, method="ipw", normalize=False, **options)


def test_one_treated_cluster_leaves_only_the_control_its_error():
    totals = (df.y * (df.g > 0) / 0.9).groupby(df.g).sum() / 10
    fit = ipw(df.g == 0, cluster="g")
    later = ipw(df.g == 0).with_cov(cluster="g")
    for result in fit, later, pickle.loads(pickle.dumps(fit)), esteq.stack({"a": fit}):
        assert_allclose(result.se, [np.nan, np.nan, totals.sem()])
    assert np.isfinite(ipw(df.g == 0, cluster="g", withhold=False).se).all()


@pytest.mark.parametrize(
    ("treated", "options", "withheld"),
    [
        (df.index == 0, {}, [0, 1]),
        (df.g == 0, {}, []),
        (df.g < 2, {"cluster": "g"}, []),
        (df.g > 0, {"cluster": "g"}, [0, 2]),
        (df.g.isin([1, 2, 3, 15]), {"cluster": "g", "by": "half"}, [1, 3]),
    ],
)
def test_only_what_rests_on_one_unit_is_withheld(treated, options, withheld):
    assert np.flatnonzero(np.isnan(ipw(treated, **options).se)).tolist() == withheld
