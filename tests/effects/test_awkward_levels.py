"""Redundant, separated and single levels, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.special import expit, log_ndtr

import esteq
from esteq import Effects


def fit(y, X, labels, mean=lambda eta: eta, residual=lambda r: r, **options):
    def psi(y, X, t):
        r = residual(y - mean(X @ t["beta"] + sum(t[key] for key in labels)))
        return {"beta": X * r[:, None], **dict.fromkeys(labels, r)}

    init = {"beta": np.zeros(X.shape[1]), **{key: Effects(x) for key, x in labels.items()}}
    return esteq.fit(psi, y, X, init=init, **options)


def panel(units=20, periods=6, seed=0):
    rng = np.random.default_rng(seed)
    unit, time = (a.ravel() for a in np.indices((units, periods)))
    X = rng.normal(size=(len(unit), 2))
    return rng, X, X @ [0.5, -0.5] + 0.5 * rng.normal(size=units)[unit], {"unit": unit, "time": time}


def assert_as_on(rows, y, X, labels, **options):
    """The fit to all rows is the fit to these."""
    whole, part = (
        fit(y, X, labels, **options),
        fit(y[rows], X[rows], {k: x[rows] for k, x in labels.items()}, **options),
    )
    assert whole.nobs == part.nobs == rows.sum()
    assert_allclose(whole.params, part.params, rtol=1e-8)
    assert_allclose(whole.se, part.se, rtol=1e-8)
    unit = labels["unit"]
    assert_allclose(
        whole.with_cov("CR1S", cluster=unit).se, part.with_cov("CR1S", cluster=unit[rows]).se, rtol=1e-8
    )
    return whole


@pytest.mark.parametrize("scale", [1, 1e9, 1e-6])
def test_groups_without_events_are_separated(scale):
    rng, X, eta, labels = panel()
    y = scale * (1 + rng.poisson(np.exp(eta))) * (labels["unit"] % 7 > 0)
    result = assert_as_on(y > 0, y, X, labels, mean=np.exp)
    assert (np.isneginf(result.effects["unit"]) == (np.arange(20) % 7 == 0)).all()
    assert "18 separated rows (3 infinite effects)" in str(result)
    assert "incidental" not in str(result)


def test_a_logit_loses_groups_on_both_sides_and_says_that_it_is_biased():
    rng, X, eta, labels = panel(80)
    y = 1.0 * (rng.random(len(eta)) < expit(eta))
    y[:6], y[6:12] = 0, 1
    share = y.reshape(80, 6).mean(axis=1)[labels["unit"]]
    result = assert_as_on((share > 0) & (share < 1), y, X, labels, mean=expit)
    assert result.effects["unit"][:2].tolist() == [-np.inf, np.inf]
    assert "incidental-parameter bias" in " ".join(str(result).split())
    probit = esteq.mle(
        lambda y, X, t: log_ndtr((2 * y - 1) * (X @ t["beta"] + t["unit"])), y, X,
        init={"beta": np.zeros(2), "unit": Effects(labels["unit"])},
    )  # fmt: skip
    assert probit.nobs == result.nobs


def test_a_combination_of_levels_separates():
    rng, X, eta, labels = panel()
    unit, time = labels.values()
    rows = ((unit < 10) == (time < 3)) | ((unit < 2) & (time == 4))  # two blocks, linked only by zeros
    y = (1 + rng.poisson(np.exp(eta))) * ((unit < 10) == (time < 3))
    result = assert_as_on(
        y[rows] > 0, y[rows], X[rows], {"unit": unit[rows], "time": time[rows]}, mean=np.exp
    )
    assert "2 redundant" in str(result)


def test_separated_levels_keep_their_rows_for_other_equations():
    rng, X, eta, labels = panel()
    unit, x = labels["unit"], X[:, 0]
    y = (1 + rng.poisson(np.exp(eta))) * (unit > 1)

    def psi(y, x, t):
        mu = np.exp(t["b"] * x + t["unit"])
        return {"b": x * (y - mu), "mean": mu - t["mean"], "unit": y - mu}

    result = esteq.fit(psi, y, x, init={"b": 0, "mean": 0, "unit": Effects(unit)}, cov="HC0")
    assert result.nobs == len(y)
    assert_allclose([result.params[1], result.se[1]], [y.mean(), y.std() / len(y) ** 0.5], rtol=1e-8)


@pytest.mark.parametrize("mean", [lambda eta: eta, np.exp])
def test_singletons_change_nothing(mean):
    rng, X, eta, labels = panel()
    y = 1.0 + rng.poisson(np.exp(eta))
    labels["unit"][:4], labels["time"][3] = [100, 101, 102, 102], 100  # the last two go one after the other
    result = assert_as_on(np.arange(len(y)) > 3, y, X, labels, mean=mean)
    assert "4 singletons" in str(result)
    assert "weight zero" not in str(result)
    effects = result.effects
    assert_allclose(mean(X[0] @ result.params + effects["unit"][100] + effects["time"][0]), y[0])
    assert np.isfinite(result.with_cov("HC3").se).all()


def test_an_absorbed_regressor_is_named_or_left_undetermined():
    rng, X, eta, labels = panel()
    y, born = eta + rng.normal(size=len(eta)), rng.normal(size=20)[labels["unit"]]
    for extra in (np.ones(len(y)), labels["time"] - born):
        wider, names = np.column_stack([X, extra]), ["a", "b", "age"]
        with pytest.raises(esteq.IdentificationError, match="absorb 'age'"):
            fit(y, wider, labels, names=names)
        result, without = fit(y, wider, labels, names=names, nuisance="age"), fit(y, X, labels)
        assert np.isnan(result.params[2])
        assert_allclose(result.se[:2], without.se, rtol=1e-8)
    with pytest.raises(esteq.IdentificationError, match="a combination of 'a' and 'age'"):
        fit(y, np.column_stack([X, X[:, 0] + born]), labels, names=names)


def test_a_regressor_that_separates_is_refused():
    rng, X, eta, labels = panel()
    X[:, 1] = rng.random(len(eta)) < 0.1
    y = (1 + rng.poisson(np.exp(eta))) * (1 - X[:, 1])
    with pytest.raises(esteq.ConvergenceError, match="diverges"):
        fit(y, X, labels, mean=np.exp)
    assert np.isfinite(fit(y, X, labels, mean=np.exp, nuisance=1).se[0])


@pytest.mark.parametrize("units", [4, 20])
def test_one_treated_cluster_or_row_is_withheld(units):
    rng, X, eta, labels = panel(units)
    unit, time = labels.values()
    y = eta + rng.normal(size=len(eta))
    X[:, 1] = (unit == 0) & (time > 2)
    for kind in ("CR1", "CR2", "CR3"):
        assert np.isnan(fit(y, X, labels, cluster=unit, cov=kind).se).tolist() == [False, True]
    X[:, 1] = (unit < 2) & (time > 2)
    assert np.isfinite(fit(y, X, labels, cluster=unit).se).all()
    X[:, 1] = (unit == 0) & (time == 5)
    assert np.isnan(fit(y, X, labels).se).tolist() == [False, True]


def test_huber_from_a_start_where_it_is_flat():
    rng, X, eta, labels = panel(periods=4)
    y = 500 + eta + rng.standard_t(2, size=len(eta))
    y[:4] += [-50, -60, 50, 60]  # this level has a root, but no slope there
    results = [fit(y, X + shift, labels, residual=lambda r: np.clip(r, -1.3, 1.3)) for shift in (0, 100)]
    assert_allclose(results[0].params, results[1].params, rtol=1e-7)
    assert_allclose(results[0].se, results[1].se, rtol=1e-6)
    effects = results[0].effects
    fitted = X @ results[0].params + sum(effects[key].to_numpy()[x] for key, x in labels.items())
    assert_allclose(np.bincount(labels["unit"], np.clip(y - fitted, -1.3, 1.3)), 0, atol=1e-8)


def test_refusals():
    rng, X, eta, labels = panel()
    y, unit = eta + rng.normal(size=len(eta)), labels["unit"]
    for jumping in (lambda r: 0.5 - (r < 0), lambda r: r * (abs(r) < 1.5)):
        with pytest.raises(esteq.PsiError, match="jumps"):
            fit(y, X, labels, residual=jumping)
    with pytest.raises(esteq.PsiError, match="other rows"):
        fit(y, X, labels, residual=lambda r: r + 0.5 * np.roll(r, 1))
    with pytest.raises(esteq.IdentificationError, match="Every row is separated"):
        fit(1.0 * (unit % 2), X, {"unit": unit}, mean=expit)
    with pytest.raises(esteq.InputError, match="missing label"):
        fit(y, X, {"unit": np.where(unit == 3, np.nan, unit)})
    with pytest.raises(esteq.InputError, match="length of the Effects 'unit'"):
        fit(y, X, {"unit": unit[1:]})
    with pytest.raises(esteq.InputError, match="NaN"):
        fit(np.where(unit == 3, np.nan, y), X, labels)
    with pytest.raises(esteq.IdentificationError, match="does not depend on them"):
        esteq.fit(lambda y, t: {"m": y - t["m"], "u": y - t["m"]}, y, init={"m": 0, "u": Effects(unit)})
    with pytest.raises(esteq.ConvergenceError, match="could not be solved"):
        fit(-abs(y), X, labels, mean=np.exp)


def test_labels_as_people_have_them_and_a_psi_for_one_row():
    rng, X, eta, labels = panel()
    frame = pd.DataFrame({"y": eta + rng.normal(size=len(eta)), "x": X[:, 0], "unit": labels["unit"]})
    frame = frame.assign(
        region=np.where(frame.unit < 8, "west", "east"), year=pd.Categorical(2000 + labels["time"])
    )
    frame = frame.sample(frac=1, random_state=0)

    def psi(y, x, t):
        r = y - t["b"] * x - t["unit"] - t["cell"]
        return {"b": x * r, "unit": r, "cell": r}

    init = {"b": 0, "unit": Effects(frame.unit), "cell": Effects(frame.region, frame.year)}
    result = esteq.fit(psi, frame.y, frame.x, init=init)
    assert result.effects["cell"].index.names == ["region", "year"]
    assert result.effects["cell"]["east", 2000] == result.effects["cell"]["west", 2000] == 0
    assert "unit (20), cell (12); 2 redundant" in str(result)
    by_row = esteq.fit(esteq.rowwise(psi), frame.y, frame.x, init=init)
    assert_allclose(by_row.se, result.se)
    joined = esteq.stack({"one": result, "two": by_row}, units="rows")
    assert_allclose(joined.cov, np.full((2, 2), joined.cov[0, 0]))
    with pytest.raises(esteq.InputError, match="indexes"):
        esteq.fit(psi, frame.y, frame.x, init=init | {"unit": Effects(frame.unit.sort_index())})


@pytest.mark.parametrize("mean", [lambda eta: eta, np.exp])
def test_many_levels_in_any_order_of_rows(mean):
    rng, X, eta, labels = panel(34_000, 3)
    y, order = 1.0 * rng.poisson(np.exp(eta)), rng.permutation(len(eta))
    first = fit(y, X, labels, mean=mean)
    second = fit(y[order], X[order], {key: x[order] for key, x in labels.items()}, mean=mean)
    assert first.nobs == second.nobs
    assert_allclose([first.params, first.se], [second.params, second.se], rtol=1e-9)
    assert_allclose(first.effects["unit"], second.effects["unit"], atol=1e-8)


@pytest.mark.parametrize("seed", [21, 25, 26, 31, 59, 60])
def test_the_separated_rows_are_those_that_a_linear_program_finds(seed):
    rng, is_logit = np.random.default_rng(seed), seed % 2
    n = int(rng.integers(120, 300))
    labels = {"a": rng.integers(n // 4, size=n), "b": rng.integers(rng.integers(3, n // 6), size=n)}
    X = rng.normal(size=(n, 1))
    eta = 0.5 * X[:, 0] + 1.5 * rng.normal(size=n)[labels["a"]] + rng.normal(size=n)[labels["b"]]
    y = 1.0 * (rng.random(n) < expit(eta) if is_logit else rng.poisson(np.exp(eta - 1)))
    # The most rows that a direction can move toward their outcomes, while it moves none away.
    D = (
        np.hstack([X, *(x[:, None] == np.unique(x) for x in labels.values())])
        * np.where(y > 0, 1, -1)[:, None]
    )
    free = (y == 0) | bool(is_logit)
    constraints = LinearConstraint(np.hstack([D, -np.eye(n)]), 0, np.where(free, np.inf, 0))
    bounds = Bounds(
        np.r_[np.full(D.shape[1], -np.inf), np.zeros(n)], np.r_[np.full(D.shape[1], np.inf), free]
    )
    most = -milp(np.r_[np.zeros(D.shape[1]), -np.ones(n)], constraints=constraints, bounds=bounds).fun
    assert f"{round(most)} separated rows" in str(fit(y, X, labels, mean=expit if is_logit else np.exp))


def test_labels_that_change_after_the_fit():
    y, x, labels = np.array([1.0, 9, 2, 7, 4, 12]), np.array([0.0, 0, 1, 1, 2, 2]), np.array([3, 5] * 3)

    def psi(y, x, t):
        r = y - t["slope"] * x - t["unit"]
        return {"slope": x * r, "unit": r}

    result = esteq.fit(psi, y, x, init={"slope": 0, "unit": Effects(labels)})
    labels[:] = labels[::-1]
    assert result.effects["unit"].to_dict() == pytest.approx({3: 7 / 3 - 1.5, 5: 28 / 3 - 1.5})


def test_blocks_without_keys_must_come_in_the_order_of_init():
    rng, X, eta, labels = panel()
    y, unit = eta + rng.normal(size=len(eta)), Effects(labels["unit"])

    def psi(y, X, t):
        r = y - X @ t["beta"] - t["unit"]
        return X * r[:, None], r

    in_order = esteq.fit(psi, y, X, init={"beta": np.zeros(2), "unit": unit})
    assert_allclose(in_order.params, fit(y, X, {"unit": labels["unit"]}).params)
    with pytest.raises(esteq.PsiError, match="another order"):
        esteq.fit(psi, y, X, init={"unit": unit, "beta": np.zeros(2)})


def test_single_equations_without_keys_are_not_taken_for_one_another():
    rng, X, eta, labels = panel()
    y, x, unit = eta + rng.normal(size=len(eta)), X[:, 0], Effects(labels["unit"])

    def psi(y, x, t):
        r = y - x * t["beta"] - t["unit"]
        return r, x * r

    in_order = esteq.fit(psi, y, x, init={"unit": unit, "beta": 0})
    assert_allclose(in_order.params, fit(y, X[:, :1], {"unit": labels["unit"]}).params)
    with pytest.raises(esteq.PsiError, match="another order"):
        esteq.fit(psi, y, x, init={"beta": 0, "unit": unit})
