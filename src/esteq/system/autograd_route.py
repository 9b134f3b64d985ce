"""The autograd route: a ψ that cannot be recorded is called as it is, and autograd differentiates the call."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import agree, nudged
from esteq.compiler.plain.returns import blocks_of
from esteq.compiler.trace.recording import unless_unrecordable
from esteq.compiler.unrecorded import by_autograd, secants
from esteq.limits import require_memory
from esteq.system.numeric import Numeric, NumericPoint
from esteq.system.route import Factors, Partial, Selection, Want

_CHECK_STEP = 1e-5  # relative, for the secant that confirms a derivative


class Autograd(Numeric):
    """As on the numeric route, nothing is known of ψ's form, and all rows are one block."""

    name = "autograd"
    exact = True

    def at(self, beta: Array) -> _Point:
        return _Point(self, beta)

    def boxed(self, beta: Any) -> Any:
        """The (n, q) array of ψ, at parameters that autograd follows."""
        psi = self.psi.with_function(by_autograd.followed(self.psi.function), self.psi.equations)
        returned = psi.call(by_autograd.unpacked(self.psi.layout, beta))
        return by_autograd.matrix([x for _, x in blocks_of(returned, self.psi.layout)], self.arrangement)

    def is_confirmed(self, beta: Array) -> bool:
        """Whether autograd sees the plain ψ in every row, and its derivative agrees with a secant."""
        plain, move = self.at(beta).scores(slice(None)), nudged(beta, _CHECK_STEP) - beta
        rows = np.flatnonzero(np.isfinite(plain).all(axis=1))
        weights = secants.mixture(len(rows))  # of both signs, so that no error cancels over rows
        found = unless_unrecordable(by_autograd.jacobian, lambda b: weights @ self.boxed(b)[rows], beta)
        if found is None or not len(rows) or not np.isfinite(found[1]).all():
            return False
        value, jacobian = found
        size = abs(plain[rows]).sum(axis=0) + abs(jacobian) @ abs(move) / _CHECK_STEP
        return agree(weights[None] @ plain[rows], value[None]) and secants.confirms(
            lambda b: weights @ self.at(b).scores(rows), beta, move, value, jacobian @ move, size
        )


class _Point(NumericPoint):
    """Where autograd gives NaN, as it does behind np.where, or has no rule, differences take over."""

    _route: Autograd

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        if not want.jacobian:
            return super().sums(rows, weights, want)
        scores = self.scores(rows)
        self._route.note_variation(scores)
        weights = np.ones(len(scores)) if weights is None else weights
        found = unless_unrecordable(
            by_autograd.jacobian, lambda beta: weights @ self._route.boxed(beta)[rows], self._beta
        )
        if found is None or not np.isfinite(jacobian := found[1]).all():
            return super().sums(rows, weights, want)
        return Partial(
            weights @ scores, jacobian if want.directions is None else jacobian @ want.directions, scores
        )

    def factors(self, rows: Selection) -> Factors:
        arrangement, p = self._route.arrangement, len(self._beta)
        require_memory(3 * arrangement.n * arrangement.q * p, "The Jacobian of every row, by autograd,")
        found = unless_unrecordable(
            by_autograd.pushed, lambda beta: self._route.boxed(beta)[rows], self._beta, np.eye(p)
        )
        if found is None or not np.isfinite(found[1]).all():
            return super().factors(rows)
        return self._by_parameter(np.moveaxis(found[1], -1, 0))
