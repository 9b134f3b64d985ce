"""The result of a fit that was given earlier estimates."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from esteq.combine.given_system import derivative
from esteq.combine.joined import Joined
from esteq.combine.steps import Step
from esteq.cov.weighting import plain_meat
from esteq.errors import CovarianceError
from esteq.results.fit import Fit, Unavailable
from esteq.results.hypotheses.test import Test
from esteq.results.kinds.from_influence import InfluenceEstimate


class TwoStepFit(Joined, Fit, kind="TwoStepFit"):  # type: ignore[override]
    """A fit whose errors include those of the estimates that it was given."""

    _model = None

    @property
    def _step(self) -> Step:
        current = self._revived()
        return next(step for step in current._steps if step.token is current._own)

    def _refuse(self, *_: Any) -> NoReturn:
        raise NeedsAllEquations(
            "This fit was given earlier estimates, and what was asked for would leave out their error. Use wald or "
            "conf_int, or stack the equations of both steps in one psi."
        )

    _root: Any = property(_refuse)
    _under_null = _refuse

    def lr_test(self, other: Fit) -> Test:
        """Refused: with estimates from an earlier step, the likelihood ratio is not chi-squared."""
        self._refuse()

    @property
    def _objective(self) -> Any:  # type: ignore[override]
        return self._step.origin._objective

    @property
    def _covariance(self) -> Any:  # type: ignore[override]
        step = self._step
        return next(source.covariance for source in self._revived()._sources if step in source.steps)

    @property
    def _dependent(self) -> bool:
        return bool(self._step.covariance.declares_dependence)

    @property
    def nobs(self) -> int:
        """The number of observations of the second step."""
        return int(self._pickled["nobs"] if self._pickled else self._step.origin.nobs)

    route = property(lambda self: self._step.origin.route, doc=Fit.route.__doc__)
    route_reason = property(lambda self: self._step.origin.route_reason, doc=Fit.route_reason.__doc__)
    passes = property(lambda self: self._step.origin.passes, doc=Fit.passes.__doc__)
    effects = property(lambda self: self._step.origin.effects, doc=Fit.effects.__doc__)
    moments = property(lambda self: self._step.origin.moments, doc="As for `gmm`.")
    weight_matrix = property(lambda self: self._step.origin.weight_matrix, doc="As for `gmm`.")

    def j_test(self) -> Test:
        """Hansen's test of the over-identifying restrictions of `gmm`, allowing for the given estimates' error."""
        current, step = self._revived(), self._step
        if step.given is None or not hasattr(step.origin, "_unfitted"):
            raise Unavailable("Only a fit by gmm has over-identifying restrictions to test.")
        system = step.origin._outcome.system.restricted(step.origin._unfitted(), None)
        root = step.origin._root
        assert step.given.places is not None
        # The moments that were not fitted take the second step's place, as one more estimate with influence values.
        values = system.values(root.params) @ system.left.T
        gaps = InfluenceEstimate.of(system.total(root.params), values, like=step.origin, withhold=False)
        slopes = derivative(system, root.params, step.given.places, np.zeros((len(step.given.places), 1)))[0]
        unfitted = replace(
            step, token=gaps._influence, k=len(slopes), drift=None, origin=gaps,
            given=step.given._replace(slopes=slopes, places=None),
        )  # fmt: skip
        steps = [*(other for other in current._steps if other is not step), unfitted]
        steps = [
            replace(s, covariance=plain_meat(s.covariance), declared=None) if s.known is None else s
            for s in steps
        ]
        contrast = np.eye(sum(one.k for one in steps))[-unfitted.k :]
        joined = Joined._of(_point=gaps.params, _contrast=contrast, _steps=steps, _members={})
        joined = joined._estimated(None, None, False, keep=True)
        variance = contrast @ joined._variance.matrix @ contrast.T
        return Test("Hansen's J", float(gaps.params @ np.linalg.solve(variance, gaps.params)), unfitted.k)

    def _counts(self) -> list[tuple[str, str]]:
        origin = self._step.origin
        if self._step.known is not None:
            return []
        sizes = (
            step.name
            if step.known is not None
            else f"{step.name} ({step.influence.data.nobs:,} observations)"
            for step in self._steps
            if step is not self._step
        )
        facts = [("Observations", origin._count()), ("Given", f"{', '.join(sizes)}, with their error")]
        if getattr(origin, "_overidentifying", 0):
            facts.append(("Hansen's J", self.j_test()._outcome()))
        return facts + Fit._details(origin)


class NeedsAllEquations(CovarianceError, Unavailable):
    """A two-step fit has no one root. It is an AttributeError so that `hasattr` answers."""
