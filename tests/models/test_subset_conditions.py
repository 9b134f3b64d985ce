"""`subset=` as text, against pandas' `query` and R's logic of missing values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

rng = np.random.default_rng(0)
df = pd.DataFrame({name: rng.integers(3, size=200) for name in ("a", "b", "odd name")})
df = df.assign(y=rng.normal(size=200), s=rng.choice(["p & q", "r or", "t"], 200), flag=rng.random(200) < 0.5)


@pytest.mark.parametrize(
    "text",
    [
        "a == 1 and b == 2", "a == 1 or b == 2 and not flag", "a == 1 & b == 2", "flag | a == 0", "0 < a <= b",
        "a in [0, 2]", "a not in (0, 2)", "s in ['p & q', 'r or']", "s != ['t']", "not (a == 1 or y > 0.5)",
        "`odd name` > 0 and ~flag", "(a > 0 and b > 0) == flag", "a + b in [1, 2]", "y.between(-1, 1) and flag",
    ],
)  # fmt: skip
def test_conditions_select_what_query_does(text):
    assert_allclose(esteq.ols("y ~ 1", df, subset=text).params, df.query(text).y.mean())


def test_a_missing_value_decides_only_where_the_rest_cannot():
    gappy = df.assign(a=df.a.where(df.index % 4 > 0))
    a, b = gappy.a, gappy.b
    cases = {
        "a == 1 or b == 2": (a == 1) | (b == 2),
        "not a == 1": a.isin([0, 2]),
        "a not in [1]": a.isin([0, 2]),
    }
    for text, rows in cases.items():
        assert_allclose(esteq.ols("y ~ 1", gappy, subset=text).params, df.y[rows].mean())


def test_a_part_that_is_no_condition_is_refused():
    with pytest.raises(esteq.InputError, match="true or false"):
        esteq.ols("y ~ 1", df, subset="flag and a")
