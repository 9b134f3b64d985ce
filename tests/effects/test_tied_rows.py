"""Two equal rows in a level with a slope have one effect between them, so they are no singletons."""

import numpy as np
import pandas as pd
import pytest

import esteq


@pytest.mark.parametrize("seed", range(3))
def test_a_binary_panel_with_varying_slopes_matches_dummies(seed):
    values = np.random.default_rng(seed).random((200, 3)) < 0.35
    data = pd.DataFrame(1.0 * values, columns=["y", "a", "x"]).assign(g=np.arange(200) // 2)
    dummies = pd.get_dummies(data.g).to_numpy(float)
    X = np.column_stack([data.a, dummies, dummies * data[["x"]].to_numpy()])
    inverse = np.linalg.pinv(X, 1e-10)
    fitted, df = X @ inverse @ data.y, len(X) - np.linalg.matrix_rank(X)

    fit = esteq.ols("y ~ a | g[x]", data, cov="model")
    assert fit.nobs == 2 * (data.groupby("g").x.nunique() == 1).sum()
    assert fit.df == pytest.approx(df)
    assert fit.se**2 == pytest.approx(((data.y - fitted) ** 2).sum() / df * inverse[0] @ inverse[0])
    assert np.asarray(fit.fitted) == pytest.approx(fitted, abs=1e-7)
