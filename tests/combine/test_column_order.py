"""A frame that psi has changed still has names, which must be in the order of the given parameters."""

import numpy as np
import pandas as pd
import pytest

import esteq

DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["y", "a", "x"]).assign(
    Intercept=1.0
)


def written(X):
    X = X.copy()
    X["a"] = 1
    return X


@pytest.mark.parametrize("changed", [written, lambda X: X.assign(a=1)])
@pytest.mark.parametrize("product", [lambda X, b: X @ b, np.dot, lambda X, b: (b * X).sum(axis=1)])
def test_a_changed_frame_keeps_the_order_of_the_first_step(changed, product):
    model = esteq.ols("y ~ a + x", DATA)

    def mean(columns):
        def psi(X, t):
            return product(changed(X), t["m"]) - t["mu"]

        return esteq.fit(psi, DATA[columns], init={"mu": 0}, given={"m": model}, units="rows")

    assert mean(["Intercept", "a", "x"]).params == pytest.approx(model.params @ [1, 1, DATA.x.mean()])
    with pytest.raises(esteq.InputError, match="Put them in the same order"):
        mean(["Intercept", "x", "a"])
