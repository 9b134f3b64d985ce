"""Labelled values meet estimates by name, or are refused. They never meet in the wrong order."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

FRAME = pd.DataFrame(np.random.default_rng(0).normal(1, size=(80, 4)), columns=["y", "v", "a", "b"])
FRAME["Intercept"] = 1.0
FIT = esteq.ols("y ~ a + b", FRAME)
MEANS, NAMES = FRAME[["b", "a", "Intercept"]].mean(), list(FIT.names)
BOTH = esteq.stack({"y": FIT, "v": esteq.ols("v ~ b + a", FRAME)})


@pytest.mark.parametrize(
    "f",
    [
        lambda b: MEANS @ b,
        lambda b: b @ MEANS,
        lambda b: (MEANS * b).sum(),
        lambda b: b[0] + MEANS[["b", "a"]] @ b[1:],
        lambda b: (FRAME[["b", "a", "Intercept"]] @ b).mean(),
    ],
)
def test_values_in_another_order_are_refused(f):
    with pytest.raises(esteq.InputError, match="another order"):
        FIT.transform(f)


@pytest.mark.parametrize(
    "f",
    [
        lambda b: MEANS[NAMES] @ b,
        lambda b: b[0] + MEANS["a"] * b["a"] + MEANS["b"] * b[2],
        lambda b: (FRAME[NAMES] @ b).mean(),
        lambda b: MEANS.to_numpy()[::-1] @ b,
        lambda b: MEANS[NAMES].to_numpy() @ b + b.std() - np.sqrt(np.mean((b - b.mean()) ** 2)),
    ],
)
def test_values_that_are_put_in_order_are_taken(f):
    assert_allclose(FIT.transform(f).params, FRAME.y.mean())


def test_members_whose_terms_come_in_another_order():
    with pytest.raises(esteq.InputError, match="another order"):
        BOTH.transform(lambda t: t["y"] - t["v"])
    expected = esteq.ols("I(y - v) ~ a + b", FRAME)
    for found in BOTH["y"] - BOTH["v"], BOTH.transform(lambda t: t["y"] - t["v"][NAMES]):
        assert_allclose([found.params, found.se], [expected.params, expected.se])


def test_the_same_estimates_in_another_order_are_contrasts():
    assert_allclose((FIT - FIT[[1, 2, 0]]).params, FIT.params - np.roll(FIT.params, -1))


def test_numbered_levels_are_names_and_numbered_values_are_not():
    frame = FRAME.assign(k=np.arange(80) % 3)
    fits = {key: esteq.ols("y ~ 0 + C(k, levels=[0, 1, 2])", frame) for key in "ab"}
    both = esteq.stack(fits)
    assert_allclose((both["a"] - both["b"][::-1]).params, 0, atol=1e-12)
    first, second = FIT.transform(lambda b: b[:2] + 1), FIT.transform(lambda b: b[1:] * 2)
    assert_allclose((first - second[::-1]).params, first.params - second.params[::-1])
