"""Every ready-made equation: against delicatessen, with repeated rows, and on an exact route."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from catalogue import cases
from delicatessen import estimating_equations
from numpy.testing import assert_allclose

import esteq
from esteq import equations

CASES = cases(400, p=3)
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_matches_delicatessen(case):
    found = case.ours()
    if case.psi is equations.beta_regression or getattr(case.psi, "func", None) is equations.tobit:
        case = replace(case, peer_init=found[0])  # its own search takes seconds, and still checks the root
    for ours, theirs in zip(found, case.theirs(deriv_method="capprox", dx=1e-6), strict=True):
        assert_allclose(ours, theirs[: len(ours)], rtol=case.rtol, atol=1e-8)


@each_case
def test_takes_an_exact_route(case):
    fit = case.fit()
    assert fit.route == "factored", fit.route_reason


@each_case
def test_freq_of_two_is_a_duplicated_row(case):
    freq = np.random.default_rng(1).integers(1, 3, 400)
    counted, repeated = case.fit(freq=freq), case.fit([column.repeat(freq, axis=0) for column in case.data])
    assert_allclose(counted.params, repeated.params, rtol=1e-7, atol=1e-9)
    assert_allclose(counted.se, repeated.se, rtol=1e-7)


def test_the_manual_maps_every_delicatessen_name():
    page = (Path(__file__).parents[2] / "docs" / "equations.md").read_text()
    names = {name for name in dir(estimating_equations) if name.startswith("ee_")}
    assert set(re.findall(r"`(ee_\w+)`", page)) >= names


@pytest.mark.parametrize(
    ("psi", "y", "init"),
    [
        (partial(equations.glm, family="binomial"), [0, 1, 3, 0, 0, 0], [0]),
        (partial(equations.glm, family="binomial", trials=np.full(6, 2)), [0, 1, 3, 0, 0, 0], [0]),
        (partial(equations.glm, family="gamma", link="log"), [1, 1, -1, 2, 3, 4], [0]),
        (equations.negative_binomial, [0, 9, -0.5, 0, 3, 14], [0, 1]),
    ],
)
def test_an_outcome_outside_the_family_is_refused(psi, y, init):
    with pytest.raises(esteq.EsteqError, match="row 2"):
        esteq.fit(psi, y, np.ones((6, 1)), init=init)
