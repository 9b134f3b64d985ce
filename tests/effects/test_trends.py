"""Slopes by level do not depend on the origin of their columns."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

rng = np.random.default_rng(0)
unit, site, t = rng.integers(30, size=600), rng.integers(4, size=600), rng.integers(-5, 6, 600)
t = t * (unit != 3)  # one unit's trend is truly redundant
x = rng.normal(size=600) + 0.1 * t**2
y = x + 0.02 * unit * t + 0.01 * (unit + site) * t**2 + rng.normal(size=600)
frame = pd.DataFrame(
    {"y": y, "x": x, "z": x + rng.normal(size=600), "unit": unit, "site": site, "t": 1.0 * t}
)


def fit(time, degree, on=unit, change=lambda r: r):
    def psi(y, x, time, theta):
        fitted = theta["x"] * x + theta["unit"] + theta["site"]
        r = change(y - fitted - sum(theta[f"t{k}"] * time**k for k in range(1, degree + 1)))
        return {"x": x * r, "unit": r, "site": r} | {f"t{k}": r * time**k for k in range(1, degree + 1)}

    init = {"x": 0, "unit": esteq.Effects(unit), "site": esteq.Effects(site)}
    init |= {f"t{k}": esteq.Effects(on) for k in range(1, degree + 1)}
    return esteq.fit(psi, y, x, time.astype(float), init=init)


def by_dummies(degree, on):
    """The coefficient and its HC1 error, without the rows that the dummies fit exactly."""
    trends = (np.eye(30)[on] * t[:, None] ** k for k in range(1, degree + 1))
    D = np.column_stack([np.eye(30)[unit], np.eye(4)[site], *trends])
    u, v = (column - D @ np.linalg.lstsq(D, column)[0] for column in (x, y))
    slope = u @ v / (u @ u)
    factor = len(y) / (len(y) - 1 - np.linalg.matrix_rank(D))
    return slope, np.sqrt(factor * ((u * (v - slope * u)) ** 2).sum()) / (u @ u)


@pytest.mark.parametrize("on", [unit, site], ids=["largest factor", "smaller factor"])
@pytest.mark.parametrize(("origin", "degree"), [(0, 3), (30, 2), (2000, 1), (2000, 2), (2000, 3), (1.7e9, 1)])
def test_any_origin(origin, degree, on):
    found = fit(t + origin, degree, on)
    assert_allclose([*found.params, *found.se], by_dummies(degree, on), 1e-6)


@pytest.mark.parametrize("on", [unit, site], ids=["largest factor", "smaller factor"])
@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize(
    ("origin", "degree"), [(0, 2), (30, 1), (30, 2), (2000, 1), (2000, 2), (1e5, 3), (1e7, 2)]
)
def test_past_the_digits_of_psi_it_is_right_or_refused(origin, degree, on, opaque):
    try:
        found = fit(t + origin, degree, on, (lambda r: np.array(r.tolist())) if opaque else (lambda r: r))
    except esteq.IdentificationError as error:
        assert origin > 0 and "Centre" in str(error)
    else:
        assert_allclose(found.params, by_dummies(degree, on)[0], 1e-5)
        assert_allclose(found.se, by_dummies(degree, on)[1], 1e-3)


def test_a_psi_with_flat_rows():
    near, far = (fit(t + origin, 2, change=lambda r: np.clip(r, -1.345, 1.345)) for origin in (0, 2000))
    assert_allclose([far.params, far.se], [near.params, near.se], rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("effects", "origin"),
    [
        ("unit[t] + site", 1.7e9),
        ("unit + site[t]", 1.7e9),
        ("unit[t, I(t**2)] + site + t", 2000.0),
        ("unit[t, I(t**2), I(t**3)] + site", 2000.0),
    ],
)
def test_built_in_models(family, effects, origin):
    counts = frame.assign(y=np.random.default_rng(1).poisson(np.exp(1 + 0.2 * x + 0.005 * t * unit)))
    moved = counts.assign(t=t + origin)
    near, far = (esteq.glm(f"y ~ x | {effects}", rows, family=family) for rows in (counts, moved))
    assert_allclose([far.params, far.se], [near.params, near.se], rtol=1e-6)
    assert_allclose(far.predict(moved[::-3]).params, near.fitted[::-3], rtol=1e-5, atol=1e-6)
    assert_allclose(far.marginal_effects("x").se, near.marginal_effects("x").se, rtol=1e-5)


@pytest.mark.parametrize("effects", ["unit + state[[t, I(t**2)]]", "state[[t, I(t**2)]] + site + unit"])
def test_trends_whose_constant_is_that_of_a_nested_factor(effects):
    rows = frame.assign(state=unit // 5, u=t, t=t + 2000.0)
    found = esteq.ols(f"y ~ x | {effects}", rows)
    dummies = "C(unit) + C(state):u + C(state):I(u**2)" + " + C(site)" * ("site" in effects)
    expected = esteq.ols(f"y ~ x + {dummies}", rows, cov="HC1")
    assert_allclose([found.params, found.se], [expected[["x"]].params, expected[["x"]].se], rtol=1e-7)
    assert_allclose(found.predict(rows).params, expected.fitted, atol=1e-6)


def test_instruments_and_partitions():
    moved = frame.assign(t=t + 2000.0)
    near, far = (esteq.iv("y ~ [x ~ z + I(z**2)] | unit[t, I(t**2)]", rows) for rows in (frame, moved))
    assert_allclose([far.params, far.se], [near.params, near.se], rtol=1e-7)
    with dask.config.set(scheduler="sync"):
        lazy = esteq.ols("y ~ x | unit[t, I(t**2)] + site", dd.from_pandas(moved, npartitions=2))
    assert_allclose([*lazy.params, *lazy.se], by_dummies(2, unit), rtol=1e-7)


def test_effects_are_those_of_the_columns_as_written():
    moved = frame.assign(t=t + 2000.0)
    fit = esteq.ols("y ~ x | unit[t, I(t**2)]", moved)
    parts = [moved.unit.map(effect) * moved.t**power for power, effect in enumerate(fit.effects.values())]
    assert_allclose(sum(parts) + fit.params[0] * x, fit.fitted, atol=1e-6)
    with pytest.raises(esteq.InputError, match="do not determine"):
        fit.predict(moved[unit == 3].assign(t=2001.0))
