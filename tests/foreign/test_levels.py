"""The levels of a statsmodels formula's categorical terms are nuisances, as in esteq's own formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import esteq

pytestmark = pytest.mark.filterwarnings("ignore")

rng = np.random.default_rng(0)
df = pd.DataFrame({"x": rng.normal(size=300), "g": rng.integers(6, size=300), "y": rng.normal(size=300)})
df = df.assign(region=df.g // 2, area=df.g**2, a=(rng.random(300) < 0.5) * (df.g != 3) * 1)


@pytest.fixture(autouse=True, params=["patsy", "formulaic"])
def engine(request, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", request.param)


@pytest.mark.parametrize("redundant", ["C(region)", "area"])
def test_redundant_levels_leave_the_slope_its_error(redundant):
    fit = esteq.sandwich(smf.ols(f"y ~ x + C(g) + {redundant}", df).fit())
    expected = smf.ols("y ~ x + C(g)", df).fit(cov_type="HC0")
    assert_allclose(fit["x"].se, expected.bse["x"])
    assert_allclose(pickle.loads(pickle.dumps(fit))["x"].se, expected.bse["x"])


def test_a_separated_level_leaves_the_slope_its_error():
    fit = esteq.sandwich(smf.logit("a ~ x + C(g)", df).fit(disp=0))
    expected = smf.logit("a ~ x + C(g)", df[df.g != 3]).fit(disp=0, cov_type="HC0")
    assert_allclose(fit["x"].se, expected.bse["x"], rtol=1e-5)


def test_redundant_slopes_are_still_refused():
    with pytest.raises(esteq.IdentificationError):
        esteq.sandwich(smf.ols("y ~ x + I(2 * x) + C(g)", df).fit())
