"""The errors that esteq raises on purpose, and the wording that they share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from esteq._types import Array


class EsteqError(Exception):
    """The root of every error that esteq raises on purpose."""


class InputError(EsteqError, ValueError):
    """The data, the start or an option cannot be used as given."""


class NotARootError(InputError):
    """Estimates from elsewhere do not solve the equations. `finding` says how far they are from doing so."""

    def __init__(self, message: str, finding: str = "") -> None:
        super().__init__(message)
        self.finding = finding


class PsiError(EsteqError, ValueError):
    """ψ does not return one valid row of equations for each independent unit."""


class IdentificationError(EsteqError):
    """The equations do not determine the parameters."""


class CovarianceError(EsteqError):
    """The covariance or test that was asked for is not valid for this fit."""


class ConvergenceError(EsteqError):
    """No root was found.

    Attributes
    ----------
    last : ndarray or None
        The last iterate.
    history : tuple of ndarray
        Every iterate, from the start to the last.
    """

    def __init__(self, message: str, history: Sequence[Array] = ()) -> None:
        super().__init__(message)
        self.history = tuple(history)
        self.last = self.history[-1] if self.history else None


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote items for a message.

    >>> listing(["a", "b", "c"])
    "'a', 'b' and 'c'"
    """
    words = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def unknown(kind: str, name: object, known: Iterable[str], likeness: float = 0.5) -> InputError:
    """The error for a name that is not one of `known`, with the nearest that has this `likeness` to it."""
    folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=likeness)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} The choices are {listing(folded.values(), 20)}.")
