"""What the bars of a model's formula set apart: absorbed effects, and instruments. This is text alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from esteq.errors import InputError

_QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*\"""")
WILDCARD = re.compile(r"(?<![\w.)\]`'\"])\.(?![\w.])")  # a dot that stands for terms
_BRACKETS = re.compile(
    r"(?P<y>[^~]+)~(?P<before>[^~]*)\[(?P<endogenous>[^~\[]+)~(?P<excluded>[^\]]+)\](?P<after>.*)", re.DOTALL
)


def split(text: str, separators: str) -> list[str]:
    """The pieces between those of the separators that are outside brackets and quotes."""
    pieces, start, depth = [], 0, 0
    for place, character in enumerate(_QUOTED.sub(lambda quoted: "x" * len(quoted[0]), text)):
        depth += (character in "([{") - (character in ")]}")
        if character in separators and not depth:
            pieces.append(text[start:place].strip())
            start = place + 1
    return [*pieces, text[start:].strip()]


def _has_tilde(text: str) -> bool:
    return "~" in _QUOTED.sub("", text)


class Parts(NamedTuple):
    """A formula as the user wrote it, the same without its effects, and those."""

    written: str
    regression: str  # with instruments, in the form `y ~ x + d | x + z`
    effects: str | None = None


def with_effects(formula: str) -> Parts:
    """Read `y ~ x | effects`."""
    own, *rest = split(formula, "|")
    if any(map(_has_tilde, rest)) or _BRACKETS.fullmatch(own):
        raise InputError(
            f"The formula {formula!r} has instruments, which this model cannot use. Use esteq.iv."
        )
    if len(rest) > 1:
        raise InputError(
            f"The formula {formula!r} has more than one '|'. Join the effects with '+', as in "
            "'y ~ x | firm + year', and pass any clusters as cluster=."
        )
    return Parts(formula, own, rest[0]) if rest else Parts(formula, formula)


def _with_regressors_for_dot(own: str, instruments: str) -> str:
    """In `y ~ x + d | . - d + z` the dot is the regressors, as in R's ivreg, unless those have a dot too."""
    regressors = own.partition("~")[2].strip()
    if not WILDCARD.search(regressors):
        instruments = WILDCARD.sub(lambda dot: f"({regressors})" if dot.start() else regressors, instruments)
    return f"{own} | {instruments}"


def with_instruments(formula: str) -> Parts:
    """Read `y ~ x + d | x + z`, `y ~ x + [d ~ z] | effects` or fixest's `y ~ x | effects | d ~ z`."""
    own, *rest = split(formula, "|")
    stages = [part for part in rest if _has_tilde(part)]
    others = [part for part in rest if not _has_tilde(part)]
    brackets = _BRACKETS.fullmatch(own)
    if len(others) > 1 or len(stages) + bool(brackets) > 1:
        raise InputError(
            f"The formula {formula!r} is ambiguous, or has a part that iv does not use. With z an instrument "
            "for d, write 'y ~ x + d | x + z'; "
            "or with absorbed effects, 'y ~ x + [d ~ z] | firm' or 'y ~ x | firm | d ~ z'."
        )
    if brackets:
        y, before, endogenous, excluded, after = brackets.groups()
    elif stages:
        stage = stages[0] if len(split(stages[0], "~")) > 1 else stages[0][1:-1]  # lfe has it in parentheses
        (y, _, exogenous), (endogenous, _, excluded) = own.partition("~"), stage.partition("~")
        before, after = f"{exogenous} + ", ""
    else:
        return Parts(formula, _with_regressors_for_dot(own, *others) if others else formula)
    regression = f"{y}~{before}{endogenous.strip()}{after} |{before}{excluded.strip()}{after}"
    return Parts(formula if others or stages else regression, regression, *others)
