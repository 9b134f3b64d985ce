"""Numbers as text, with as many digits as their errors deserve."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

_FAR = 1e4  # no symmetric interval reaches this many standard errors
_MOST_DIGITS = 12  # of an estimate, however small its error; a solver's result has no more
_LEAST_PVALUE = 1e-4  # the last of its four decimals
_LARGEST_STATISTIC = 1e6  # that is written out in full


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def measured(estimate: float, se: float, *others: float, digits: int = 3, places: int = 4) -> list[str]:
    """An estimate, its error and any limits, all to the place of the error's last shown digit.

    Ordinary numbers get `places` decimals at least, so that most tables have even columns.

    >>> measured(1234.56789, 0.01234, 1234.5437)
    ['1234.5679', '0.0123', '1234.5437']
    >>> measured(2.5e-9, 1.5e-9)
    ['2.50e-09', '1.50e-09']
    """
    values = (estimate, se, *others)
    if not 0 < se < math.inf or not math.isfinite(estimate):
        return [plain(value, digits + 3) for value in values]
    top = _exponent(max(abs(estimate), se))  # the powers of ten of the first digit and the last
    last = max(_exponent(se) + 1 - digits, top + 1 - _MOST_DIGITS)
    is_ordinary = -5 < top < 9 and last > -10 and last <= _exponent(se) < 7  # so decimals stay short
    if is_ordinary:
        decimals = max(-last, places if se < 100 and top < 6 else 0)
        return [f"{value:z.{decimals}f}" if math.isfinite(value) else plain(value) for value in values]

    def scientific(value: float) -> str:
        if not value or not math.isfinite(value):
            return plain(value)
        return f"{value:.{max(digits - 1, _exponent(value) - last)}e}"

    return [scientific(value) for value in values]


def with_limits(estimate: float, se: float, limits: Iterable[float], **options: int) -> list[str]:
    """As `measured`, but a limit that a working scale has taken far off, or very near zero, has its own digits.

    >>> with_limits(2.0, 30.0, [3.4e-13, 1.2e13])
    ['2.0000', '30.0000', '3.4e-13', '1.2e+13']
    """
    limits = list(limits)
    value, error, *texts = measured(estimate, se, *limits, **options)
    for place, limit in enumerate(limits):
        if abs(limit) > _FAR * max(abs(estimate), se) or (limit and not float(texts[place])):
            texts[place] = plain(limit, 3)
    return [value, error, *texts]


def plain(value: float, digits: int = 4) -> str:
    """A number without an error; nothing if it is missing."""
    return "" if math.isnan(value) else f"{value:z.{digits}g}"


def statistic(value: float) -> str:
    return f"{value:z.2f}" if abs(value) < _LARGEST_STATISTIC else plain(value, 3)


def probability(value: float) -> str:
    if value < _LEAST_PVALUE:
        return f"<{_LEAST_PVALUE:.4f}"
    return "" if math.isnan(value) else f"{value:.4f}"


def aligned(cells: Sequence[str]) -> list[str]:
    """The cells, padded on the right so that decimal points line up once they are right-justified."""
    wholes = [re.match(r"[(<]?-?[\d,]+", cell) for cell in cells]
    tails = [whole and len(cell) - whole.end() for cell, whole in zip(cells, wholes, strict=True)]
    longest = max(filter(None, tails), default=0)
    if longest + max(len(whole[0]) if whole else 0 for whole in wholes) > max(map(len, cells)) + 4:
        return list(cells)  # the scales are so unlike that lining up would only scatter them
    return [
        cell if tail is None else cell + " " * (longest - tail)
        for cell, tail in zip(cells, tails, strict=True)
    ]


def degrees(df: float) -> str:
    return f"{round(df, 1):.12g}"
