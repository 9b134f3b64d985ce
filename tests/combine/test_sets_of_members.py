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
    for way in "m.x", lambda t: t["m"]["x"]:
        assert_allclose(both.confidence_set(way), member.confidence_set("x"), rtol=1e-5)


def test_a_member_without_smooth_equations_has_its_t_interval(frame):
    fits = {"q": esteq.quantile("y ~ x", frame, cluster="g"), "o": esteq.ols("e ~ z", frame, cluster="g")}
    both = esteq.stack(fits)
    assert_allclose(both.confidence_set(lambda t: t["q"][1]), both["q.x"].conf_int(), rtol=1e-6)


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("name", MEMBERS)
def test_a_published_estimate_and_a_member_leave_each_others_sets_alone(frame, name, cluster):
    member, published = (
        MEMBERS[name](frame, cluster=cluster),
        esteq.Estimate.from_cov([1], [[0.01]], names=["p"]),
    )
    both = esteq.stack({"m": member, "known": published})
    assert_allclose(both.confidence_set(lambda t: t["m"]["x"]), member.confidence_set("x"), rtol=1e-5)
    assert_allclose(both.confidence_set("known.p"), published.conf_int(), rtol=1e-6)


def test_influence_values_keep_their_scale_where_rows_do_not_count(frame):
    fit = esteq.ols("y ~ x", frame, weights=1.0 * (frame.z > 0))
    assert_allclose(esteq.Estimate.from_influence(fit.params, fit.influence).se, fit.se)
    assert_allclose(esteq.Estimate.from_influence(fit.params[1], fit.influence[:, 1]).se, fit.se[1])
    assert_allclose(esteq.Estimate.from_influence(fit.params[1], fit.influence.T[1]).se, fit.se[1])
    repeated = esteq.ols("y ~ x", frame, freq=1 + frame.g)
    with pytest.raises(esteq.InputError, match="freq="):
        esteq.Estimate.from_influence(repeated.params, repeated.influence)


def test_a_stack_says_which_member_rests_on_few_clusters(frame):
    whole, part = (esteq.ols("y ~ 1", frame, cluster="pair", subset=rows) for rows in (None, "pair < 4"))
    assert "effective clusters carry the error of 'part.Intercept'," in " ".join(
        str(esteq.stack({"whole": whole, "part": part})).split()
    )


def test_surplus_instruments_and_corrections_for_leverage_keep_a_members_set(frame):
    wide = frame.assign(v=frame.z**2)
    for member in esteq.iv("y ~ [x ~ z + v]", wide), esteq.ols("y ~ x | g", wide):
        for cov in "HC3", "small-sample":
            both = esteq.stack({"m": member, "o": esteq.ols("e ~ z", wide)}).with_cov(cov)
            assert_allclose(both.confidence_set("m.x"), member.with_cov(cov).confidence_set("x"), rtol=1e-5)


def test_a_function_of_a_small_sample_stack_is_tested_under_the_null(frame):
    ratio = esteq.fit(lambda d, r: d.time - r * d.z, frame, init=1, cov="small-sample")
    both = esteq.stack({"r": ratio, "o": esteq.ols("e ~ x", frame)}).with_cov("small-sample")
    assert_allclose(both.confidence_set(lambda t: t["r"]), ratio.confidence_set(0), rtol=1e-5)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_each_member_keeps_its_own_leverage_beside_one_that_jumps(frame, cluster):
    fits = {
        "q": esteq.quantile("y ~ time", frame, cluster=cluster),
        "o": esteq.ols("z ~ time", frame, cluster=cluster),
    }
    own = np.concatenate([fit.with_cov("small-sample").se for fit in fits.values()])
    assert_allclose(esteq.stack(fits).with_cov("small-sample").se, own, rtol=1e-6)


def test_members_with_other_counts_keep_their_own_leverage(frame):
    fits = {
        "o": esteq.ols("z ~ time", frame, freq=1 + frame.pair % 3),
        "q": esteq.quantile("y ~ time", frame),
    }
    found = esteq.stack(fits).with_cov("small-sample").se
    assert_allclose(
        found, np.concatenate([fit.with_cov("small-sample").se for fit in fits.values()]), rtol=2e-3
    )


def test_a_member_of_a_survey_keeps_the_psus_that_it_lacks(frame):
    design = esteq.cov.Survey(psu="g")
    whole, part = (esteq.ols("time ~ 1", d, cov=design) for d in (frame, frame[frame.g < 5]))
    both = esteq.stack({"whole": whole, "part": part}, units="rows")
    assert_allclose(both.confidence_set("part.Intercept"), both.confidence_set(lambda t: t["part"][0]))
