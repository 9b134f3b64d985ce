"""What a model declares to rest on one unit is withheld wherever its clusters are first given."""

import numpy as np
import pandas as pd
import pytest

import esteq

rng = np.random.default_rng(0)
g = np.repeat(np.arange(12), 20)
FRAME = pd.DataFrame({"g": g, "x": rng.normal(size=240), "y": rng.exponential(size=240), "event": 1})
FRAME["a"], FRAME["e"] = (g == 3) * 1, 1 / 12


def lone_arm():
    return esteq.ate("y ~ 1", FRAME, treatment="a", method="ipw", normalize=False, known_propensity="e")


def test_an_arm_of_one_cluster_in_a_stack():
    both = esteq.stack({"ipw": lone_arm(), "ols": esteq.ols("y ~ x", FRAME)}, cluster="g")
    assert np.isfinite(lone_arm().se).all()
    assert np.isnan(both.se).tolist() == [True, True, False, False, False]


def test_an_arm_of_one_cluster_that_is_given():
    def psi(frame, t):
        return {"gap": frame["y"] - t["gap"] - t["effect"]}

    assert np.isnan(esteq.fit(psi, FRAME, init={"gap": 0}, given={"effect": lone_arm()[0]}, cluster="g").se)


@pytest.mark.parametrize(("terms", "strata"), [("x", "a"), ("x + a", None)])
def test_a_survival_curve_of_one_cluster_in_a_stack(terms, strata):
    curves = esteq.cox(f"Surv(y, event) ~ {terms}", FRAME, strata=strata).survival([1.0], at={"a": [0, 1]})
    both = esteq.stack({"curves": curves, "ols": esteq.ols("y ~ 1", FRAME)}, cluster="g")
    assert np.isnan(curves.with_cov(cluster="g").se).tolist() == [False, True]
    assert np.isnan(both.se).tolist() == [False, True, False]
