"""A member has the same confidence set in a stack as by itself, whatever stands beside it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq


@pytest.fixture(scope="module")
def frame():
    z, u, v, e = np.random.default_rng(1).normal(size=(4, 200))
    columns = {"y": u, "x": 0.3 * z + 0.9 * u + 0.3 * v, "z": z, "e": e, "time": np.exp(e), "event": 1}
    return pd.DataFrame(columns).assign(pair=np.arange(200) // 2, g=np.arange(200) // 25)


MEMBERS = {
    "iv": lambda d, **k: esteq.iv("y ~ [x ~ z]", d, **k),
    "effects": lambda d, **k: esteq.ols("y ~ x | pair", d, **k),
    "cox": lambda d, **k: esteq.cox("Surv(time, event) ~ x", d, **k),
}


@pytest.mark.parametrize("other", [esteq.ols, esteq.quantile])
@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_keeps_its_set(frame, name, other):
    member = MEMBERS[name](frame)
    both = esteq.stack({"m": member, "o": other("e ~ z", frame)})
    assert_allclose(both.confidence_set("m.x"), member.confidence_set("x"), rtol=1e-5)


def test_a_member_without_smooth_equations_has_its_t_interval(frame):
    fits = {"q": esteq.quantile("y ~ x", frame, cluster="g"), "o": esteq.ols("e ~ z", frame, cluster="g")}
    both = esteq.stack(fits)
    assert_allclose(both.confidence_set("q.x"), both["q.x"].conf_int(), rtol=1e-6)


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("name", MEMBERS)
def test_a_published_estimate_and_a_member_leave_each_others_sets_alone(frame, name, cluster):
    member, published = (
        MEMBERS[name](frame, cluster=cluster),
        esteq.Estimate.from_cov([1], [[0.01]], names=["p"]),
    )
    both = esteq.stack({"m": member, "known": published})
    assert_allclose(both.confidence_set("m.x"), member.confidence_set("x"), rtol=1e-5)
    assert_allclose(both.confidence_set("known.p"), published.conf_int(), rtol=1e-6)


def test_influence_values_keep_their_scale_where_rows_do_not_count(frame):
    fit = esteq.ols("y ~ x", frame, weights=1.0 * (frame.z > 0))
    assert_allclose(esteq.Estimate.from_influence(fit.params, fit.influence).se, fit.se)
    assert_allclose(esteq.Estimate.from_influence(fit.params[1], fit.influence[:, 1]).se, fit.se[1])
    repeated = esteq.ols("y ~ x", frame, freq=1 + frame.g)
    with pytest.raises(esteq.InputError, match="freq="):
        esteq.Estimate.from_influence(repeated.params, repeated.influence)


def test_a_stack_says_which_member_rests_on_few_clusters(frame):
    whole, part = (esteq.ols("y ~ 1", frame, cluster="pair", subset=rows) for rows in (None, "pair < 4"))
    assert "effective clusters carry the error of 'part.Intercept'," in " ".join(
        str(esteq.stack({"whole": whole, "part": part})).split()
    )
