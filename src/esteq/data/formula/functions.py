"""The functions of a formula, and which rows each one reads.

Whatever is not listed here can still be called, but is taken to mix the rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from esteq._types import Array
from esteq.data.formula.lags import lag
from esteq.errors import InputError


@dataclass(frozen=True)
class Marked:
    """What `C(...)` returns: values to be treated as categories."""

    values: Any
    contrasts: Any = None
    levels: Any = None


def _side_by_side(*columns: Any) -> Array:
    if any(getattr(getattr(column, "dtype", None), "kind", "") in ("m", "M") for column in columns):
        raise InputError(
            "An outcome of dates or durations has no one unit. Turn it into numbers, such as days since the start."
        )
    return np.column_stack(columns)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONTRASTS = _words("Treatment Sum Poly Helmert Diff")
TYPES = _words("float int str bool")

# These learn knots or moments from the data, keep them in their argument `_state`, and use them if there.
MOMENTS = _words("center scale standardize")
SPLINES = _words("bs cr cs cc")
LEARNERS = MOMENTS | SPLINES | {"poly"}

FUNCTIONS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in sorted(CONTRASTS | LEARNERS | {"contr", "I"})},
    **{name: getattr(np, name) for name in sorted(_words("log log2 log10 log1p exp exp2 expm1"))},
    **{name: getattr(np, name) for name in ("abs", "sqrt", "sin", "cos", "floor")},
    "np": np,
    "exp10": partial(np.power, 10.0),  # formulaic's is x**10
    "C": Marked,
    "lag": lag,
    "cbind": _side_by_side,
    "offset": TRANSFORMS["I"],
}
ELSEWHERE = {  # what users of R write
    "factor": "Write C(...).",
    "relevel": "Write C(g, Treatment('b')).",
    "i": "Write C(year, Treatment(2005)), or treated:C(year, Treatment(2005)).",
    "diff": "Write I(x - lag(x)); in a panel, I(x - lag(x, by=firm, time=year)).",
    "ifelse": "Write np.where(condition, yes, no).",
    "mean": "Write x.mean(), or center(x).",
    "asinh": "Write np.arcsinh(x).",
    "pmax": "Write np.maximum(a, b).",
    "pmin": "Write np.minimum(a, b).",
    "cut": "Write C(np.digitize(x, [low, high])), or add pandas' cut to the frame.",
    "ns": "For a natural spline, write cr(x, df=...).",
    "strata": "For a Cox model, pass strata= to esteq.cox.",
    "cluster": "Pass cluster=.",
    "Surv": "Write it alone on the left, as Surv(time, event) or Surv(entry, time, event).",
}

# The rest are names of functions and of methods alike.

# They say what becomes of missing values.
FILL_GAPS = _words("fillna isna isnull notna notnull isnan isfinite nan_to_num combine_first")

# They give a value where some of their arguments have none.
SKIP_GAPS = _words("fmax fmin replace nansum nanmean nanmax nanmin nanmedian")

# They choose between values by their first argument.
CHOICES = _words("where mask select")

# They give few values, so a float32 must not be widened on its way in: 0.3 would no longer equal it.
DISCRETE = _words("""
    eq ne lt le gt ge between isin map replace digitize round around rint floor ceil trunc sign equal
    not_equal less less_equal greater greater_equal
""")

# They count a true value as 1. NumPy's own sum of two booleans is their logical or.
COUNTING = _words("add radd sub rsub subtract negative")

# A row's result comes from that row of each argument, as in any ufunc.
ELEMENTWISE = FILL_GAPS | COUNTING | _words("""
    I offset cbind exp10 column_stack where mask select choose clip abs round around fix isclose sinc
    real eq ne lt le gt ge between mul rmul multiply div rdiv divide truediv floordiv mod pow rpow astype
    to_numpy copy array asarray float64 float32 int64 int32 ones_like zeros_like full_like
""")  # fmt: skip

# They look each row of their first argument up in the others, which are tables.
LOOKUPS = LEARNERS | _words("C isin map apply replace digitize interp")

# The same, with the table first.
TABLE_FIRST = _words("polyval searchsorted take")

# All of those that learn nothing from the other rows.
ONE_ROW = ELEMENTWISE | TABLE_FIRST | (LOOKUPS - LEARNERS)

# A row's result comes from the rows near it, and is missing where there are none.
SHIFTS = _words("lag shift diff pct_change")
FILLS = _words("ffill bfill interpolate")
NEIGHBOURS = SHIFTS | FILLS | {"rolling"}

# A row's result depends on where the series starts.
RUNNING = _words("cumsum cumprod cummax cummin nancumsum accumulate expanding ewm roll gradient convolve")
