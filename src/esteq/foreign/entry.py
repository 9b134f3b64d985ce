"""The sandwich at estimates from elsewhere: those of the user's ψ, or of another library's model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._revival import recalling
from esteq.api.fit import sandwich as at_estimates
from esteq.api.problem import Keys
from esteq.cov.base import Covariance
from esteq.cov.choose import NAMED, choose
from esteq.cov.model import Information
from esteq.data.arrays import is_sparse, library
from esteq.data.rows import pandas_index
from esteq.errors import InputError, NotARootError
from esteq.foreign import of_linearmodels, of_pyfixest, of_sklearn, of_statsmodels
from esteq.foreign.model import ForeignModel, unsupported
from esteq.models.inputs.from_arrays import as_matrix
from esteq.models.regression.glm import glm
from esteq.models.regression.iv import iv
from esteq.models.regression.ols import ols
from esteq.results.calls import Call
from esteq.results.fit import Fit

_READERS = {
    "statsmodels": of_statsmodels.read,
    "linearmodels": of_linearmodels.read,
    "pyfixest": of_pyfixest.read,
}
_MODELS: dict[str, Callable[..., Fit]] = {"ols": ols, "glm": glm, "iv": iv}
_MODEL_BASED = {"penalised": None, "linear": NAMED["homoskedastic"]}  # the other equations are likelihoods


def sandwich(psi: Any, *data: Any, **keywords: Any) -> Fit:
    """The result of `fit` at estimates from elsewhere, which must lie within a tenth of an error of the root.

    Parameters
    ----------
    psi
        An estimating function, as for `fit`. Or a fitted model of statsmodels, linearmodels, pyfixest or
        scikit-learn, which brings its own estimates, names, weights and offsets.
    *data
        The data of an estimating function.
    **keywords
        With an estimating function, `at`, in any form that `init` may have, and `names`, `weights`, `freq`,
        `cluster`, `cov`, `fixed`, `nuisance`, `withhold` and `influence_rows`, as for `fit`. With a model,
        `cluster`, `cov`, `nuisance` and `withhold`; and for scikit-learn, the `X`, `y` and `weights` that it
        was fitted with.

    Examples
    --------
    >>> import numpy as np, esteq, statsmodels.api as sm
    >>> y = np.array([1, 2, 4, 7])
    >>> esteq.sandwich(lambda y, mean: y - mean, y, at=3.5).se.round(4)
    array([1.1456])
    >>> esteq.sandwich(sm.OLS(y, np.ones(4)).fit()).se.round(4)
    array([1.1456])
    """
    if callable(psi) and not hasattr(psi, "get_params"):
        return at_estimates(psi, *data, **keywords)
    if data:
        raise InputError(
            "A fitted model takes no further arguments by position. For scikit-learn, pass X= and y=."
        )
    return _of_model(psi, **keywords)


@checks_keywords
def _of_model(
    result: Any,
    /,
    *,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    nuisance: Keys = (),
    withhold: bool = True,
    X: Any = None,
    y: Any = None,
    weights: Any = None,
) -> Fit:
    model = _read(result, X, y, weights)
    if model.dependence and cluster is None and cov is None:
        raise InputError(
            f"This {model.title} was fitted with the covariance {model.dependence!r}, which allows for dependent "
            'rows. Give sandwich the same, as cluster= or cov=, or pass cov="HC0" to take the rows as independent.'
        )
    by_model = cluster is None and isinstance(cov, str) and cov == "model"
    covariance = "model" if by_model else model.resolve(choose(cov, cluster))
    options = {"nuisance": nuisance, "withhold": withhold}
    try:
        declared = list(nuisance) if np.iterable(nuisance) and not isinstance(nuisance, str) else [nuisance]
        levels = {"nuisance": [*model.nuisance, *(key for key in declared if key is not None)]}
        fit = _verified(model, covariance, options | levels)
    except NotARootError as error:
        raise InputError(
            f"This {model.title} does not solve its own equations on these data: {error.finding}. Either the data "
            "or the weights have changed since it was fitted, or it was penalised, or it stopped before it "
            "converged. Fit it again, with a smaller tolerance."
        ) from None
    call = Call.of("sandwich", [model], {"cov": covariance, **options})
    return fit._replace(_foreign=model, _call=call, _title=f"{model.title} of {model.library}")


def _read(result: Any, X: Any, y: Any, weights: Any) -> ForeignModel:
    if isinstance(result, ForeignModel):  # from a pickle
        return result
    if library(result) == "sklearn":
        return of_sklearn.read(result, X, y, weights)
    if isinstance(result, Fit):
        raise InputError("This is already a fit of esteq. Its with_cov gives any other covariance.")
    if library(result) not in _READERS:
        raise unsupported(f"a {type(result).__name__} of {library(result)}")
    if not (X is None and y is None and weights is None):
        raise InputError(
            f"A model of {library(result)} holds its own data and weights, so leave out X, y and weights."
        )
    model = _READERS[library(result)](result)
    return replace(model, index=pandas_index(model.frame))


def _verified(model: ForeignModel, covariance: Covariance | str, shared: dict[str, Any]) -> Fit:
    """The fit at the model's estimates: one of esteq's own models where that solves the same equations."""
    import pandas as pd

    from esteq.foreign.likelihoods import SCORES

    options, y = dict(model.options), pd.Series(model.y, model.labels, copy=False)
    if model.method in _MODELS:
        X = model.X if is_sparse(model.X) else pd.DataFrame(model.X, y.index, list(model.names), copy=False)
        with recalling(as_matrix(X, "X").names, model.params):
            return _MODELS[model.method](y, X, cov=covariance, **options, **shared)
    weights, third = options.pop("weights", None), options.pop("Z", options.pop("offset", np.zeros(len(y))))
    by_model = _MODEL_BASED.get(model.method, Information("model", "inverse observed information"))
    fit = at_estimates(
        partial(SCORES[model.method], **options), y, model.X, third, at=model.params, names=model.names,
        weights=weights, cov=choose(covariance, None, by_model), **shared,
    )  # fmt: skip
    return fit._replace(_model=by_model)
