"""What an estimate is made of, and how one is made from another.

Every estimate is, to first order, a linear function of a fit's k working directions, whose covariance is
a `Variance`. That function is kept apart from the covariance: multiplying them out would cost contrasts
of an ill-conditioned fit their digits, and m predictions m² numbers. It also lets `with_cov` exchange
the covariance alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from esteq._types import Array
from esteq.cov.variance import Variance
from esteq.data.arrays import read_only
from esteq.data.params import Layout, Part
from esteq.errors import CovarianceError
from esteq.limits import require_memory
from esteq.linalg.rank import equilibrate
from esteq.results.derived import resampled
from esteq.results.derived.drift import Drift
from esteq.results.frozen import Frozen
from esteq.results.scales.scale import Scale
from esteq.results.selection import one_array
from esteq.results.variances import variance_from_plain

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

HELD_REGRESSORS = "The errors are the delta method's, with the regressors held at the values in the data."
HELD_BY_DEFAULT = f"{HELD_REGRESSORS} unconditional=True allows for their sampling too."


class Linearised(Frozen):
    """The state of an `Estimate`."""

    params: Array
    _point: Array  # `params`, but finite: any one solution, or one at which ψ has reached its limit
    _contrast: Array  # (m, k): the derivative of the working values along the fit's directions
    _errors: Variance | str  # or the reason why there are none
    _layout: Layout
    _labels: Any  # the names, in any sequence; None to make them from the layout
    _title: str = "Estimates"
    _notes: tuple[str, ...] = ()
    _scale: Scale | None = None  # None if each estimate is its own working value
    _drift: Drift | None = None  # None if the fit determines every direction
    _noise: Array | None = None  # a further variance for each working value, independent of all else
    _nuisance: tuple[int, ...] = ()  # the positions that the user named so, which a display may fold away
    _inputs: tuple[tuple[Any, Any], ...] = ()  # each of the user's data objects, and a snapshot of it
    _derived_from: Estimate | None = None
    _recipe: resampled.Recipe | None = None  # None if the working values are linear in the fit's
    _replicates: Array | None = None  # what that recipe makes of a bootstrap's, if they are known yet
    _stored_df: Any = 0  # the `_residual_df` of a fit that is no longer at hand
    # A pickle's errors, and its note on their few units.
    _stored_notes: tuple[Any, Sequence[str]] | None = None

    @classmethod
    def _derived_type(cls) -> type[Estimate]:
        raise NotImplementedError

    @property
    def _origin(self) -> Estimate | None:
        """The result that has the influence values and the covariance behind these estimates, if any has."""
        return self._derived_from

    @property
    def _residual_df(self) -> Any:
        """What `pool` takes for the degrees of freedom of complete data, under a normal reference; 0 if unknown.

        It is one number, or one for each direction.
        """
        origin = self._origin
        return self._stored_df if origin is None or origin is self else origin._residual_df

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each estimate."""
        return self._layout.names(stem="value") if self._labels is None else tuple(map(str, self._labels))

    @property
    def _flat(self) -> Layout:
        return one_array(self.params.shape)

    @cached_property
    def _working(self) -> Scale:
        return self._scale or Scale.of("identity", self._point)

    def _require_errors(self) -> Variance:
        if isinstance(self._errors, str):
            raise CovarianceError(self._errors)
        return self._errors

    @property
    def _variance(self) -> Variance:
        return self._require_errors()

    @cached_property
    def _undetermined(self) -> Array:
        """(m, d): whether each estimate depends on each direction that the fit leaves undetermined."""
        if self._drift is None:
            return np.zeros((len(self._point), 0), bool)
        return self._drift.noticed(self._contrast, self._working.inner)

    @cached_property
    def _fixed(self) -> Array:
        moves = self._contrast.any(axis=1)
        if self._drift is not None:
            moves |= self._undetermined.any(axis=1)
        return np.asarray(~moves if self._noise is None else ~moves & (self._noise == 0))

    @cached_property
    def _unknown(self) -> Array:
        """Which estimates have no error: the covariance withholds it, or they are undetermined."""
        withheld = self._variance.withheld(self._contrast)
        return withheld if self._drift is None else withheld | self._undetermined.any(axis=1)

    @property
    def _why_undetermined(self) -> list[str]:
        return [] if self._drift is None else self._drift.why(self._undetermined)

    @property
    def _why_unknown(self) -> str:
        withheld = self._variance.why(self._contrast[~self._undetermined.any(axis=1)])
        return " ".join([*self._why_undetermined, withheld]).strip()

    def _caveats(self) -> tuple[str, ...]:
        """The notes that also hold for whatever is derived from these estimates."""
        return self._notes

    def _require_no_later_design(self, cov: Any) -> None:
        """Refuse a survey's design for an average that, given it first, would have been the population's."""
        if HELD_BY_DEFAULT in self._notes and getattr(cov, "is_design", False):
            raise CovarianceError(
                "These averages hold the regressors fixed, but a survey's allow for their sampling. Give the design "
                "to the fit before averaging, or say which you mean with unconditional=True or False."
            )

    def _reported(self) -> Array:
        """The point, with NaN for each estimate that has no one value."""
        if self._drift is None:
            return self._point
        missing = self._undetermined & ~np.outer(self._drift.settled, self._drift.infinite)
        return read_only(np.where(missing.any(axis=1), np.nan, self._point))

    def _with(self, point: Array, **changes: Any) -> Estimate:
        """Other estimates from the same fit, which are like these but for the changes."""
        kept = ("_contrast", "_errors", "_layout", "_labels", "_title", "_scale", "_drift", "_noise")
        state = {name: getattr(self, name) for name in (*kept, "_stored_df") if name not in changes}
        state |= {"_notes": self._caveats(), "_derived_from": self._origin} | changes
        result = self._derived_type()._of(_point=read_only(point), **state)
        result.params = result._reported()
        return result

    def _taken(self, places: list[int], layout: Layout) -> Estimate:
        named = self.names if self._labels is None else self._labels
        by_row = {name: getattr(self, name) for name in ("_contrast", "_scale", "_drift", "_noise")}
        taken = {name: None if rows is None else rows[places] for name, rows in by_row.items()}
        some = self._with(self._point[places], _layout=layout, _labels=[named[i] for i in places], **taken)
        return resampled.with_recipe(some, resampled.Recipe.of_places(places, cast("Estimate", self)))

    @property
    def _tangents(self) -> Array:
        """(m, k + d): the derivative of the estimates along the determined directions, and then the rest."""
        tangents = self._contrast if self._drift is None else np.hstack([self._contrast, self._drift.moves])
        return tangents if self._scale is None else self._scale.slope[:, None] * tangents

    def _from_tangents(
        self, value: Array, tangents: Array, own: Array | None, names: Any, layout: Layout | None, title: str
    ) -> Estimate:
        """Other estimates, from their `_tangents`. `own` is a further covariance, or its diagonal."""
        value, k = np.array(value, float, ndmin=1), self._contrast.shape[1]
        contrast, drift = tangents[:, :k], self._drift and self._drift.following(tangents[:, k:])
        state = {
            "_labels": names,
            "_layout": layout or one_array(value.shape),
            "_title": title,
            "_scale": None,
        }
        if own is None or own.ndim == 1:
            return self._with(value, _contrast=contrast, _drift=drift, _noise=own, **state)
        known = self._variance
        matrix = contrast @ known.matrix @ contrast.T + own
        return self._with(
            value,
            _contrast=np.eye(len(value)),
            _errors=Variance(matrix, known.label, known.description, known.df),
            _drift=drift and replace(drift, spread=np.sqrt(matrix.diagonal())),
            _noise=None,
            _derived_from=None,
            **state,
        )

    def _derived(
        self,
        value: Array,
        jacobian: Array,
        names: Any = None,
        *,
        title: str = "Estimates",
        notes: Sequence[str] = (),
        noise: Array | None = None,
    ) -> Estimate:
        """The estimate of a function of these parameters, from its value (m,) and Jacobian (m, p).

        `noise` is a further variance for each value, independent of all else.
        """
        if self._noise is not None:
            require_memory(len(jacobian) ** 2, f"The covariance of {len(jacobian):,} estimates")
            inherited = (jacobian * self._working.slope**2 * self._noise) @ jacobian.T
            noise = inherited if noise is None else inherited + np.diag(noise)
        derived = self._from_tangents(value, jacobian @ self._tangents, noise, names, None, title)
        return derived._replace(_notes=(*derived._notes, *notes)) if notes else derived

    def _on_scale(self, scale: Scale) -> Estimate:
        """These estimates, which are on no working scale yet, on this one."""
        if scale.is_identity.all():
            return self._with(self._point)
        slope = scale.slope[:, None]
        return self._with(
            self._point,
            _scale=scale,
            _contrast=self._contrast / slope,
            _drift=self._drift and self._drift.following(self._drift.moves / slope),
            _noise=None if self._noise is None else self._noise / scale.slope**2,
        )

    def _following(self, origin: Estimate) -> Estimate:
        """These estimates under the covariance of `origin`, which is their own origin after `with_cov`."""
        assert self._origin is not None
        contrast, drift = self._contrast, self._drift
        if not np.array_equal(origin._contrast, self._origin._contrast):  # as when a stored fit is revived
            contrast = contrast @ self._origin._coordinates(origin._contrast)
            drift = drift and origin._drift and replace(drift, spread=origin._drift.spread)
        changes: dict[str, Any] = {
            "_contrast": contrast,
            "_drift": drift,
            "_errors": origin._errors,
            "_derived_from": origin,
        }
        if (recipe := self._recipe) is not None:
            changes["_recipe"] = recipe._replace(
                parts=tuple(part._following(origin) for part in recipe.parts)
            )
        return self._with(self._point, **changes)

    def _coordinates(self, moves: Array) -> Array:
        """The (k, n) combinations of the fit's directions that make these (m, n) moves of the estimates."""
        tangents = self._tangents
        rows, columns = equilibrate(tangents)
        solved = np.linalg.lstsq(rows[:, None] * tangents * columns, rows[:, None] * moves, rcond=0)[0]
        return (columns[:, None] * solved)[: self._contrast.shape[1]]

    def _plain(self) -> dict[str, Any]:
        return {
            "params": self.params,
            "point": self._point,
            "contrast": self._contrast,
            "noise": self._noise,
            "scale": self._scale and self._scale.plain(),
            "drift": self._drift and self._drift.plain(),
            "errors": self._errors if isinstance(self._errors, str) else self._errors.plain(),
            "layout": [(part.path, part.start, part.shape, part.labels) for part in self._layout.parts],
            "names": self.names,
            "title": self._title,
            "notes": self._notes,
            "nuisance": self._nuisance,
            "residual df": self._residual_df,
            "replicates": resampled.to_store(cast("Estimate", self)),
        }

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        """Format 1 has no point, scale, drift or nuisance."""
        errors, scale, drift = plain["errors"], plain.get("scale"), plain.get("drift")
        if not isinstance(errors, str):
            errors = variance_from_plain(errors)
        return cls._of(
            params=plain["params"],
            _point=plain.get("point", plain["params"]),
            _contrast=plain["contrast"],
            _noise=plain["noise"],
            _scale=scale and Scale(*scale),
            _drift=drift and Drift(**drift),
            _errors=errors,
            _layout=Layout(tuple(Part(*part) for part in plain["layout"])),
            _labels=plain["names"],
            _title=plain["title"],
            _notes=plain["notes"],
            _nuisance=plain.get("nuisance", ()),
            _stored_df=plain.get("residual df", 0),
            _replicates=plain.get("replicates"),
            _stored_notes=(errors, plain.get("few units", ())),
        )
