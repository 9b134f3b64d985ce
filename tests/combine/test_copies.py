"""An estimate is not independent of its own copy from a pickle."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq import Estimate, InputError, stack
from esteq.cov import Bootstrap

x, y, z = np.random.default_rng(0).normal(size=(3, 60))


def loaded(result):
    return pickle.loads(pickle.dumps(result))


def less(first, y=y, **options):
    return esteq.fit(
        lambda y, t: y - t["first"]["m"] - t["gap"], y, init={"gap": 0}, given={"first": first}, **options
    )


def test_a_published_estimate_keeps_its_identity():
    def paper():
        return Estimate.from_cov({"m": 0.9, "other": 1}, [[0.01, 0.005], [0.005, 0.01]])

    one = paper()
    assert_allclose(stack({"a": loaded(one["m"]), "b": loaded(one["other"])}).cov, one.cov)
    assert_allclose(stack({"a": loaded(less(one)), "b": loaded(one)}).cov[0, 1:], [-0.01, -0.005])
    assert stack({"a": loaded(one["m"]), "b": paper()["m"]}).cov[0, 1] == 0


def test_a_first_step_is_not_independent_of_its_copy():
    first = esteq.fit(lambda x, t: x - t["m"], x, init={"m": 0})
    a, b = less(first, units="independent"), less(first, z, units="independent")
    assert_allclose(stack({"a": a, "b": b}, units="independent").cov[0, 1], first.cov[0, 0])
    with pytest.raises(InputError, match="copies of one fit"):
        stack({"a": loaded(a), "b": loaded(b)}, units="independent")


def test_both_steps_are_resampled_within_strata():
    drawn = Bootstrap(30, strata=np.arange(60) % 3, seed=1, workers=1)
    first = esteq.fit(lambda x, t: x - t["m"], x, init={"m": 0})
    by_hand = esteq.fit(lambda d, gap: d - gap, y - x, init=0, cov=drawn)
    assert_allclose(less(first, units="rows", cov=drawn).se, by_hand.se)


def test_copies_of_an_external_first_step_beside_rows_that_are_paired():
    calibration, x, y = np.random.default_rng(0).normal(size=(3, 50))
    first = esteq.fit(lambda u, mean: u - mean, calibration, init=0)
    options = {"init": {"mean": 0}, "given": {"bias": first}, "units": "independent"}
    both = {
        name: esteq.fit(lambda v, t: v - t["bias"] - t["mean"], v, **options)
        for name, v in [("x", x), ("y", y)]
    }
    stacked = esteq.stack(both, units="rows")
    assert_allclose((stacked[0] - stacked[1]).se, (x - y).std() / 50**0.5)
    with pytest.raises(esteq.InputError, match="copies of one fit"):
        esteq.stack({name: pickle.loads(pickle.dumps(fit)) for name, fit in both.items()}, units="rows")


def shifted(seed, first):
    return less(first, np.random.default_rng(seed).normal(size=40))


@pytest.mark.parametrize(
    "hidden",
    [
        lambda seed, first: esteq.pool([shifted(seed + k, first) for k in range(3)]),
        lambda seed, first: loaded(shifted(seed, first)[:]),
    ],
)
def test_a_shared_first_step_is_not_forgotten_in_a_pool_or_a_pickled_selection(hidden):
    first, unrelated = (Estimate.from_cov({"m": 1.0}, [[0.25]]) for _ in range(2))
    one = hidden(0, first)
    for other in hidden(10, first), shifted(10, first), first:
        with pytest.raises(InputError, match="rest on one earlier estimate"):
            stack({"one": one, "other": other}, units="independent")
    other = hidden(10, unrelated)
    apart = stack({"one": one, "other": other}, units="independent")
    assert_allclose(apart.cov, np.diag(np.r_[one.se, other.se] ** 2))


def test_a_loaded_first_step_is_not_independent_of_its_copy():
    first = loaded(esteq.fit(lambda x, t: x - t["m"], x, init={"m": 0})[:])
    a, b = (loaded(less(first, values, units="independent")) for values in (y, z))
    with pytest.raises(InputError, match="rest on one earlier estimate"):
        stack({"a": a, "b": b}, units="independent")


def test_second_steps_on_dask_share_a_first_step():
    da = pytest.importorskip("dask.array")
    first = esteq.fit(lambda x, t: x - t["m"], x, init={"m": 0})
    a, b = (less(first, da.from_array(values, 30), units="independent") for values in (y, z))
    assert_allclose(stack({"a": a, "b": b}, units="independent").cov[0, 1], first.cov[0, 0])


def test_two_samples_with_one_proportion_are_independent():
    def site(seed):
        cases = np.random.default_rng(seed).permutation(np.arange(40) < 10) * 1.0
        first = esteq.fit(lambda x, t: x - t["m"], cases, init={"m": 0})
        return esteq.pool([less(first, values + seed, units="independent") for values in (x, y, z)])

    assert stack({"a": site(0), "b": site(1)}, units="independent").cov[0, 1] == 0
