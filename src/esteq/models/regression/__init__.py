"""The models in which an outcome follows a linear predictor.

- `ols`, with its result in `ols_fit` and the whitening of correlated errors in `gls`;
- `glm`, started by `glm_start`, which shares its `outcome` with `gee`;
- `iv`, with its result in `iv_fit`, whose tests are the auxiliary regressions of `reduced_form`;
- `gee`, which `gee_panel` solves together with a `working_correlation`;
- `robust`; and `quantile`, whose estimates are a `linear_program`'s.

The first three take absorbed effects, through `absorbed` and `absorbed_fit`.
"""
