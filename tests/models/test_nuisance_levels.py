"""The levels of a formula's categorical terms may be redundant or infinite without costing the rest."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    state, year = np.divmod(np.arange(240), 8)
    frame = pd.DataFrame({"state": state, "year": year, "region": state % 3, "x": rng.normal(size=240)})
    frame = frame.assign(post=(state < 15) * (year > 3), area=rng.random(30)[state])
    return frame.assign(y=frame.post + frame.x + rng.normal(size=240))


@pytest.mark.parametrize("coding", ["", ", Treatment(2)", ", contr.sum"])
def test_redundant_levels_leave_the_effect_as_it_is_without_them(panel, coding):
    fit = esteq.ols(
        f"y ~ post + area + C(state{coding}) + C(region):C(year)", panel, cluster="state", cov="CR0"
    )
    dummies = pd.get_dummies(pd.DataFrame({"s": panel.state, "c": panel.region * 8 + panel.year}).astype(str))
    both = panel[["y", "post"]].to_numpy(float)
    y, post = (both - dummies.to_numpy(float) @ np.linalg.lstsq(dummies.to_numpy(float), both)[0]).T
    slope = post @ y / (post @ post)
    error = np.linalg.norm(np.bincount(panel.state, post * (y - slope * post))) / (post @ post)
    assert_allclose([fit["post"].params, fit["post"].se], [[slope], [error]], 1e-7)
    assert np.isnan(fit["area"].params).all()  # which the states absorb


def test_other_redundant_columns_are_an_error_unless_they_are_declared(panel):
    formula = "y ~ post + x + I(2 * x) + C(year)"
    with pytest.raises(esteq.IdentificationError, match="nuisance="):
        esteq.ols(formula, panel)
    fit, oracle = (
        esteq.ols(formula, panel, nuisance=["x", "I(2 * x)"]),
        esteq.ols("y ~ post + x + C(year)", panel),
    )
    assert_allclose([fit["post"].params, fit["post"].se], [oracle["post"].params, oracle["post"].se], 1e-7)
    by_term = esteq.ols("y ~ post + x + poly(x, 2) + C(year)", panel, nuisance=["x", "poly(x, 2)"])
    assert np.isfinite(by_term["post"].se).all()


def test_a_level_without_events_is_as_if_left_out(panel):
    frame = panel.assign(event=(panel.y > 0) & (panel.year > 0))
    formula = "event ~ x + C(year)"
    fit, oracle = (esteq.glm(formula, data, family="binomial") for data in (frame, frame[frame.year > 0]))
    assert_allclose([fit["x"].params, fit["x"].se], [oracle["x"].params, oracle["x"].se], 1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lambda right, d: esteq.glm(f"I(y > 0) ~ x + {right}", d, family="binomial"),
        lambda right, d: esteq.iv(f"y ~ x + {right} | I(x**3) + {right}", d),
        lambda right, d: esteq.robust(f"y ~ x + {right}", d),
        lambda right, d: esteq.gee(f"y ~ x + {right}", d, cluster="state", correlation="exchangeable"),
        lambda right, d: esteq.cox(f"Surv(exp(y), region > 0) ~ x + {right}", d),
    ],
)
def test_a_coarser_factor_changes_nothing(panel, model):
    fit, oracle = (model(right, panel)["x"] for right in ("C(year) + C(year // 2)", "C(year)"))
    assert_allclose([fit.params, fit.se], [oracle.params, oracle.se], 1e-6)
