"""Watch NumPy's work on the columns that a closure reaches, where there is no record of it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.agreement import nudged
from esteq.compiler.graph import FLOAT
from esteq.system.changes import Inputs, is_grid

_STATISTICS = (np.median, np.quantile, np.percentile, np.dot)  # which no ufunc computes


def _statistics(inputs: Inputs, beta: Array) -> list[bytes]:
    """The statistics and running totals that ψ takes of its columns, and of what it computes from them."""
    seen, beside_arguments = [], inputs.psi.n_data is not None

    def watched(result: Any, shape: Shape, running: bool) -> Any:
        rows = max(shape, default=1)
        if rows > 1 and getattr(result, "dtype", None) == FLOAT and (running or rows not in result.shape):
            seen.append(result.tobytes())
        return result.view(Watched) if type(result) is np.ndarray else result

    class Watched(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            plain = [np.asarray(x) if type(x) is Watched else x for x in operands]
            return watched(getattr(ufunc, method)(*plain, **options), self.shape, method == "accumulate")

        def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
            result = super().__array_function__(function, types, args, options)
            return watched(result, self.shape if function in _STATISTICS else (), running=False)

    with suppress(Exception):  # ψ cannot run on such arrays, or at such a point
        inputs.changed(
            lambda x: x if beside_arguments and x.ndim == 1 and is_grid(x) else x.view(Watched)
        ).blocks(beta)
    return seen


def sums_with_the_parameters(inputs: Inputs, beta: Array) -> bool:
    """Whether any of those differs between values of β."""
    if not (here := _statistics(inputs, beta)):
        return False
    elsewhere = (_statistics(inputs, point) for point in (nudged(beta, 0.1), beta + 0.1))
    return any(then != now for there in elsewhere for then, now in zip(here, there, strict=False))
