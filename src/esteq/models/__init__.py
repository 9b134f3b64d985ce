"""One-line models: ordinary users of the engine, whose results show their ψ and data for stacking.

Each model takes three steps, which `regression/ols.py` shows at their plainest:

1. `inputs.arguments.read` turns `(y, X)` or `(formula, frame)` and the keywords into a `Sample`;
2. the model poses its ψ on that sample, finds a start, and has the engine solve and verify it;
3. it returns a `base.ModelFit`, which is a `Fit` that remembers the sample.

| Package      | Holds                                                                                  |
|--------------|----------------------------------------------------------------------------------------|
| `inputs`     | The reading of arguments: which rows are used, their designs, and their groups         |
| `prediction` | What follows a regression: predictions, their averages and marginal effects            |
| `regression` | `ols`, `glm`, `iv`, `gee`, `robust` and `quantile`, and their absorbed effects         |
| `nonlinear`  | `nls`                                                                                  |
| `survival`   | `cox` and `survival`, which share their risk sets                                      |
| `treatment`  | `ate`                                                                                  |

Beside them, `design` gives a formula's matrices to a user's own ψ, and `columns` and `least_squares` serve the
models that compute outside ψ.
"""
