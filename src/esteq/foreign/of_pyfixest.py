"""Read a result of pyfixest. It keeps its arrays demeaned and weighted, so its own code builds them again."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq.errors import InputError
from esteq.foreign.model import ForeignModel, unsupported, weighting

_FAMILIES = {
    "Feols": {},
    "Feiv": {},
    "Fegaussian": {},
    "Fepois": {"family": "poisson"},
    "Felogit": {"family": "binomial"},
    "Feprobit": {"family": "binomial", "link": "probit"},
}


def read(result: Any) -> ForeignModel:
    kind = type(result).__name__
    if kind not in _FAMILIES:
        raise unsupported(f"a {kind} of pyfixest")
    if not hasattr(result, "_data"):
        raise InputError("This model kept no data. Fit it with store_data=True and lean=False.")
    try:
        return _read(result, kind)
    except (AttributeError, ImportError, TypeError) as error:
        raise unsupported(
            f"a result of this version of pyfixest, whose internals have changed ({error})"
        ) from error


def _factors(written: str, codes: Any, frame: Any) -> dict[str, Any]:
    """The labels of each absorbed factor. A combination such as a^b has only the numbers that pyfixest gave it."""
    names = {name.strip().replace("^", "_"): name.strip() for name in written.split("+")}
    factors = {}
    for column in codes:
        name = column.removeprefix("__fixed_effect__(").removesuffix(")")
        name = names.get(name, name)
        factors[name] = frame[name].astype("category").array if name in frame else codes[column].to_numpy()
    return factors


def _read(result: Any, kind: str) -> ForeignModel:
    from pyfixest.estimation.formula.model_matrix import create_model_matrix

    frame, coefficients = result._data, result.coef()
    matrices: Any = create_model_matrix(
        formula=result.FixestFormula,
        data=frame.copy(deep=False),
        drop_singletons=False,
        drop_intercept=result._drop_intercept,
        weights=result._weights_name,
        offset=result._offset_name,
        context=result._context,
    )
    options: dict[str, Any] = weighting(matrices.weights, repeats=result._weights_type == "fweights")
    if matrices.fixed_effects is not None:
        options["absorb"] = _factors(result._fixef, matrices.fixed_effects, frame)
    if matrices.offset is not None:
        options["offset"] = matrices.offset.to_numpy(float)[:, 0]
    if kind == "Feiv":
        options["Z"] = matrices.instruments[result._coefnames_z].to_numpy(float)
    used = np.zeros(len(frame) + len(result._na_index) + result.n_separation_na, bool)
    used[frame.index] = True  # pyfixest numbers the rows afresh
    return ForeignModel(
        library="pyfixest",
        title=kind,
        method="iv" if kind == "Feiv" else "glm" if _FAMILIES[kind] else "ols",
        y=matrices.dependent.to_numpy(float)[:, 0],
        X=matrices.independent[coefficients.index].to_numpy(float),
        names=tuple(coefficients.index),
        params=coefficients.to_numpy(),
        se=result.se().to_numpy(),
        options=options | _FAMILIES[kind],
        used=None if used.all() else used,
        frame=frame,
        dependence=result._vcov_type if result._vcov_type in ("CRV", "HAC") else None,
    )
