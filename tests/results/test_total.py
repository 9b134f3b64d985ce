"""Totals by group and in a domain, against R's survey package."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq.cov import Survey

i = np.arange(40)
COLUMNS = {"y": 5 + 3 * np.sin(i), "w": 1 + i % 4, "h": i // 20, "psu": i // 4, "age": i}
COLUMNS |= {"g": np.where(i % 5 < 2, "a", "b"), "v": np.where(i < 9, np.nan, 1)}
d = pd.DataFrame(COLUMNS).sample(frac=1, random_state=0)


def by_names(frame):
    return esteq.total("y", frame, weights="w", by="g", subset="age >= 9", cov=Survey("h", "psu"))


@pytest.mark.parametrize(
    "totals",
    [
        lambda: by_names(d),
        lambda: by_names(pl.DataFrame(COLUMNS)),
        lambda: esteq.total(d.y, weights=d.w, by=d.g, subset=d.age >= 9, cov=Survey(d.h, d.psu)),
    ],
)
def test_svyby(totals):
    """svyby(~y, ~g, subset(svydesign(~psu, strata = ~h, weights = ~w), age >= 9), svytotal, covmat = TRUE)"""
    found = totals()
    assert found.names == ("g = a", "g = b")
    assert_allclose(found.params, [142.01709184, 254.71422883])
    assert_allclose(found.cov, [[1356.70665334, 152.48095663], [152.48095663, 3151.29520259]])


def test_rows_outside_the_domain_stay_in_any_design():
    """SE(svytotal(~y, subset(svydesign(~1, weights = ~w), age >= 9))), and the same with ~psu."""
    found = esteq.total(["y", "v"], d, weights="w", subset="age >= 9")
    assert_allclose(found.se[0], 57.6525921)
    clustered = [
        found.with_cov(cluster="psu"),
        pickle.loads(pickle.dumps(found)).with_cov(cluster=d.psu),
        esteq.total(d.y, weights=d.w, subset=d.age >= 9, cluster=d.psu),
        esteq.stack({"a": found}, cov=Survey(psu="psu")),
    ]
    assert_allclose([one.se[0] for one in clustered], 77.284890291)


@pytest.mark.parametrize("role", ["values", "weights", "by"])
def test_no_row_is_dropped_in_silence(role):
    options = {"values": "y", "weights": "w", role: "v"}
    with pytest.raises(esteq.InputError, match=r"missing.*subset="):
        esteq.total(data=d, **options)
