"""Slopes by level on columns that are far from zero are right or refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import esteq

rng = np.random.default_rng(0)
unit, site, t = rng.integers(30, size=600), rng.integers(4, size=600), rng.integers(-5, 6, 600)
t = t * (unit != 3)  # one unit's trend is truly redundant
x = rng.normal(size=600) + 0.1 * t**2
y = x + 0.02 * unit * t + 0.01 * (unit + site) * t**2 + rng.normal(size=600)


def fit(time, degree, on=unit, opaque=False):
    def psi(y, x, time, theta):
        fitted = theta["x"] * x + theta["unit"] + theta["site"]
        r = y - fitted - sum(theta[f"t{k}"] * time**k for k in range(1, degree + 1))
        r = np.array(r.tolist()) if opaque else r
        return {"x": x * r, "unit": r, "site": r} | {f"t{k}": r * time**k for k in range(1, degree + 1)}

    init = {"x": 0, "unit": esteq.Effects(unit), "site": esteq.Effects(site)}
    init |= {f"t{k}": esteq.Effects(on) for k in range(1, degree + 1)}
    return esteq.fit(psi, y, x, time.astype(float), init=init)


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("on", [unit, site], ids=["largest factor", "smaller factor"])
@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("origin", [0, 30, 300, 2000, 1e5, 1e7])
def test_right_or_refused(origin, degree, on, opaque):
    dummies = [
        np.eye(30)[unit],
        np.eye(4)[site],
        *(np.eye(30)[on] * t[:, None] ** k for k in range(1, degree + 1)),
    ]
    expected = np.linalg.lstsq(np.column_stack([x, *dummies]), y)[0][0]
    try:
        found = fit(t + origin, degree, on, opaque)
    except esteq.IdentificationError as error:
        assert origin > 0
        assert opaque or ("Centre" in str(error) and (degree > 1 or origin > 2000))
    else:
        assert_allclose(found.params, expected, 1e-5)
        assert_allclose(found.se, fit(t, degree, on).se, 1e-3)
