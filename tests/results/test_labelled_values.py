"""A value for each estimate goes by its label, in whatever order the labels come."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import esteq

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(100, 2)) * [1, 3], columns=["x", "z"])
y = X.x + rng.normal(size=100)
BACKWARDS = pd.Series({"z": 0.0, "x": 1.0})


def regression(**options):
    return esteq.fit(lambda y, X, t: X * (y - X @ t["b"])[:, None], y, X, init={"b": [2, 0.5]}, **options)


fit = regression()


def test_null_values():
    assert fit.names == ("b[x]", "b[z]")
    assert fit.wald("b", BACKWARDS).statistic == fit.wald("b", [1, 0]).statistic
    assert fit.score_test({"b": BACKWARDS}).statistic == fit.score_test("b", [1, 0]).statistic
    assert_allclose(
        esteq.stack({"a": fit.transform(lambda t: t["b"], names=["x", "z"])}).wald("a", BACKWARDS).statistic,
        fit.wald("b", [1, 0]).statistic,
    )


def test_arithmetic():
    assert_allclose((fit * BACKWARDS).params, fit.params * [1, 0])


def test_row_numbers_are_no_labels():
    values = fit.transform(lambda t: t["b"])
    assert_allclose((values * pd.Series([1, 0], [1, 0])).params, fit.params * [1, 0])


def test_errors_and_influence_values_from_elsewhere():
    assert_array_equal(fit.compare(theirs=BACKWARDS)["theirs"], [1, 0])
    influence = pd.DataFrame(fit.influence, columns=["x", "z"])[["z", "x"]]
    assert_allclose(esteq.Estimate.from_influence(fit.params, influence, names=fit.names).se, fit.se)


def test_minimum_distance():
    weight = pd.DataFrame([[1, 2], [2, 9]], ["z", "x"], ["z", "x"])
    common = fit.minimum_distance(lambda t: [t, t], 0, weight=weight)
    assert_allclose(common.params, np.average(fit.params, weights=[11, 3]))
    each = fit["b"].minimum_distance(lambda t: pd.Series({"z": t[1], "x": t[0]}), [0, 0])
    assert_allclose(each.params, fit.params)


def test_bounds_for_each_parameter_also_end_its_confidence_set():
    low = fit.params - fit.se
    bounded = regression(bounds={"b": (pd.Series(low, ["x", "z"])[::-1], None)})
    assert_allclose([bounded.confidence_set(place)[0, 0] for place in range(2)], low)


def test_rows_of_a_table():
    fits = {"x": fit, "z": fit}
    expected = esteq.table(fits, rows={"Own": [1.0, 0.0]}).to_text()
    for row in BACKWARDS, BACKWARDS.to_dict():
        assert esteq.table(fits, rows={"Own": row}).to_text() == expected
    with pytest.raises(esteq.InputError, match="a value for each"):
        esteq.table(fits, rows={"Own": {"a": 1, "b": 2}})


def test_a_mask_selects_the_estimates_to_test():
    assert fit.wald([True, True]).statistic == fit.wald("b").statistic
    assert fit.wald(BACKWARDS > 0).statistic == fit.wald("b[x]").statistic
