"""Each derivative rule, autograd's or ours, against differences of the plain function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from scipy.stats import norm

from esteq.compiler.differentiate import forward
from esteq.compiler.differentiate import rules as slopes
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import BETA, Tape, Unrecordable, leaf
from esteq.compiler.unrecorded import differences

UFUNCS = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}
NUMPY = {f for f in UFUNCS if "d" * f.nin + "->d" in f.types}
SCIPY = {f for f in slopes._special() if isinstance(f, np.ufunc)}
POINTS = np.array([[0.31, 0.62, 0.45], [1.7, 2.3, 0.83], [-0.4, 1.2, 0.2], [2.6, -0.7, 0.6]])


def derivative(function, point, place, order=1):
    with Tape():
        variable = leaf(point[place : place + 1].copy(), BETA, kind="variable")
        node = ops.each(
            function, *(variable if i == place else leaf(np.array([x])) for i, x in enumerate(point))
        )
        for _ in range(order):
            node = ops.reshape(forward.jacobian(node, variable), (1,))
    return node.value().item()


@pytest.mark.parametrize("function", sorted(NUMPY | SCIPY, key=repr), ids=lambda f: f.__name__)
@np.errstate(all="ignore")
def test_a_rule_is_right_or_absent(function):
    for point in POINTS[:, : function.nin]:
        for place, step in enumerate(1e-4 * np.eye(function.nin)):
            below, at, above = (function(*(point + k * step)) for k in (-1, 0, 1))
            if np.isfinite([below, at, above]).all():
                try:
                    first, second = (derivative(function, point, place, order) for order in (1, 2))
                except Unrecordable:
                    continue
                assert_allclose(first, (above - below) / 2e-4, rtol=1e-5, atol=1e-9)
                assert_allclose(second, (above - 2 * at + below) / 1e-8, rtol=1e-5, atol=1e-7 * (1 + abs(at)))


@pytest.mark.parametrize("function", [np.exp, np.log1p, np.tanh, np.arctan, np.maximum, np.square])
def test_autograd_still_gives_its_rules(function):
    assert slopes._from_autograd(function, 0) is not slopes._missing


@pytest.mark.parametrize("x", [-1e4, -45.0, -29.0, -3.0, 0.0, 8.0, 45.0])
def test_the_slope_of_log_ndtr_in_the_tails(x):
    far = x < -40  # where the asymptotic series of Mills's ratio is exact to rounding
    expected = -x / (1 - x**-2 + 3 * x**-4 - 15 * x**-6 + 105 * x**-8) if far else norm.pdf(x) / norm.cdf(x)
    assert_allclose(derivative(special.log_ndtr, np.array([x]), 0), expected, rtol=1e-12)


@pytest.mark.parametrize("log_variance", [0, -5, -9, -10, -11, -14, -20, -27.5])
def test_differences_do_not_reach_an_asymptote(log_variance):
    v, tau = np.linspace(0.5, 2, 30), np.exp(log_variance)
    found = differences.jacobian(lambda b: np.log(v + np.exp(b[0])), np.array([log_variance], float))
    assert_allclose(found[:, 0], tau / (v + tau), rtol=1e-4, atol=1e-13)


@pytest.mark.parametrize("log_variance", [-44.17, -53.37, -150.0])
def test_a_parameter_without_effect_has_next_to_no_slope(log_variance):
    v = np.linspace(0.5, 2, 30)
    assert (
        abs(differences.jacobian(lambda b: np.log(v + np.exp(b[0])), np.array([log_variance]))).max() < 1e-4
    )
