"""The result of `ate`, with its checks of overlap and balance."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.arrays import read_only
from esteq.data.params import Layout
from esteq.errors import CovarianceError, EsteqError
from esteq.models.base import ModelFit
from esteq.models.columns import dense_design
from esteq.models.treatment.learners import splits
from esteq.models.treatment.study import Arms, Study
from esteq.models.treatment.working import labels_of, propensity_alone
from esteq.solve.root import Root

if TYPE_CHECKING:
    import pandas as pd

    from esteq.models.treatment.equations import Effect

_RATIOS = {"log_ratio": "Ratio", "log_odds_ratio": "Odds ratio"}


class AteFit(ModelFit):
    """The contrasts, each arm's mean outcome, and then the working models' coefficients."""

    psi: Effect

    def __init__(
        self, root: Root, layout: Layout, study: Study, *args: Any, title: str, folds: Array | None
    ) -> None:
        unseen = 0 if study.observed is None else np.count_nonzero(study.observed == 0)
        notes = [f"{unseen:,} rows have no outcome, and count through the other rows."] if unseen else []
        super().__init__(root, layout, study.sample, *args, title=title, notes=notes)
        self._study, self._folds = study, folds
        first_model = min((part.start for part in self._layout.parts if _is_model(part.path)), default=None)
        self._nuisance = () if first_model is None else tuple(range(first_model, len(self.params)))

    @property
    def effect(self) -> Any:
        """The difference, ratio or odds ratio: a number, or an array if there are groups or more arms."""
        values = self[self.psi.contrast].params
        values = np.exp(values) if self.psi.contrast in _RATIOS else values
        return float(values[0]) if len(values) == 1 else values

    @cached_property
    def _weighting(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """The arrays and parameters that give the weights. The g-formula fits a propensity only on request."""
        data = dict(zip(self.psi.roles, self._data, strict=True))
        if "W" in data or "e" in data:
            return data, self._layout.unpack(self._point)
        own, theta = propensity_alone(self._study, self.psi)
        return data | own, theta

    @cached_property
    def _propensities(self) -> Array:
        return read_only(np.column_stack(self.psi.propensities(*self._weighting)))

    @property
    def propensity(self) -> Array:
        """Each row's probability of treatment, before any clipping; with more arms, a column for each."""
        return self._propensities[:, 0] if self._propensities.shape[1] == 2 else self._propensities

    @cached_property
    def _row_weights(self) -> Array:
        """Each row's weight in its own arm, times `weights`."""
        with np.errstate(all="ignore"):
            weights = self.psi.weights(*self._weighting)[0] * self._sample.weights_and_freq[0]
        return np.where(self._sample.mass > 0, weights, 0)

    def _by_arm(self, summary: Callable[[Array, Array, Array], Any]) -> Any:
        """`summary(propensity, weight, freq)` of the rows that count in each arm: two by name, or a dict."""
        arms, freq, e = self._study.arms, self._sample.weights_and_freq[1], self._propensities
        found = {}
        for code, arm in enumerate(arms.values):
            rows = (arms.codes == code) & (self._sample.mass > 0)
            found[arm] = summary(e[rows, code if e.shape[1] > 2 else 0], self._row_weights[rows], freq[rows])
        return Arms(*found.values()) if len(found) == 2 else found

    @property
    def overlap(self) -> Any:
        """The least and the greatest propensity in each arm: that of treatment, or with more arms, their own."""
        return self._by_arm(lambda pi, w, freq: (float(pi.min()), float(pi.max())))

    @property
    def effective_size(self) -> Any:
        """Kish's (Σw)²/Σw² in each arm, where w is the balancing weight times `weights`."""
        return self._by_arm(lambda pi, w, freq: float((freq @ w) ** 2 / (freq @ w**2)))

    def balance(self) -> pd.DataFrame:
        """Each confounder's standardised difference from the control arm, before and after weighting.

        Both are in units of the unweighted standard deviation, pooled over the two arms. The frame is indexed
        by confounder, and also by group and arm where there are groups or more arms.

        Examples
        --------
        >>> import esteq
        >>> data = {"y": [1, 2, 4, 7, 3, 9, 2, 6], "a": [0, 0, 0, 1, 0, 1, 1, 1], "x": [0, 0, 0, 0, 1, 1, 1, 1]}
        >>> esteq.ate("y ~ x", data, treatment="a", method="ipw").balance().abs().round(3)
           unweighted  weighted
        x       1.155       0.0
        """
        import pandas as pd

        study, design = self._study, self._sample.designs["propensity"]
        counted = self._sample.mass > 0
        X = pd.DataFrame(dense_design(design.X), columns=labels_of(design))
        X = X.loc[:, X[counted].nunique() > 1]
        weightings = {
            "unweighted": self._sample.mass,
            "weighted": self._row_weights * self._sample.weights_and_freq[1],
        }
        tables = {}
        for group, chosen in zip(study.groups.names, study.groups.members(), strict=True):
            *arms, control = (chosen[counted[chosen] & (arm[chosen] == 1)] for arm in study.assigned.T)
            for name, arm in zip(study.arm_names, arms, strict=False):
                tables[group, name] = _differences(X, arm, control, weightings)
        table = pd.concat(tables, names=["group", "arm", None])
        constant = [level for level in ("group", "arm") if len(table.index.unique(level)) <= 1]
        return table.droplevel(constant)

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        covariance = super()._chosen(cov, cluster)
        if self._folds is not None and any(
            splits(self._folds, c) for c in self._sample.cluster_codes(covariance)
        ):
            raise CovarianceError(
                "The learners were cross-fitted on folds that split these clusters. Call ate again with cluster=."
            )
        return covariance

    def _ratio(self) -> str:
        text = f"{self.effect:.4g}"
        if not (isinstance(self._errors, str) or self._unknown[0]):
            lower, upper = self[0].exp().conf_int()[0]
            text += f", with a 95% interval from {lower:.4g} to {upper:.4g}"
        return f"{text}: the exponential of {self.psi.contrast}"

    def _details(self) -> list[tuple[str, str]]:
        lines, contrast = super()._details(), self.psi.contrast
        if contrast in _RATIOS:
            several = f"fit[{contrast!r}].exp() gives each, with its interval"
            lines.append((_RATIOS[contrast], several if np.ndim(self.effect) else self._ratio()))
        try:
            ranges, sizes = self.overlap, self.effective_size
        except EsteqError as error:
            return [*lines, ("Overlap", f"in doubt, as the propensity cannot be fitted. {error}")]
        counts = self._by_arm(lambda pi, w, freq: round(freq.sum()))
        for place, (value, name) in enumerate(
            zip(self._study.arms.values, self._study.arm_names, strict=True)
        ):
            key = value if isinstance(ranges, dict) else place
            text = f"{counts[key]:,}, effective size {sizes[key]:,.1f}; propensity from "
            heading = f"Arm {name}" if isinstance(ranges, dict) else name.capitalize()
            lines.append((heading, text + "{:.3g} to {:.3g}".format(*ranges[key])))
        if self.psi.clip:
            lines.append(("Clipping", f"propensities are held within {self.psi.clip}"))
        return lines


def _is_model(path: tuple[Any, ...]) -> bool:
    return path[0] in ("propensity", "censoring", "outcome")


def _differences(
    X: pd.DataFrame, arm: Array, control: Array, weightings: Mapping[str, Array]
) -> pd.DataFrame:
    """The standardised differences between two sets of rows, under each weighting. The first gives the unit."""
    import pandas as pd

    def mean(values: Array, rows: Array, weights: Array) -> Array:
        return np.average(values[rows], axis=0, weights=weights[rows])

    values, plain = X.to_numpy(), weightings["unweighted"]
    spreads = [mean((values - mean(values, rows, plain)) ** 2, rows, plain) for rows in (arm, control)]
    gaps = {name: mean(values, arm, w) - mean(values, control, w) for name, w in weightings.items()}
    varies = np.ptp(values[np.append(arm, control)], axis=0) > 0
    return pd.DataFrame(gaps, X.columns).div(np.sqrt(np.mean(spreads, axis=0)), axis=0)[varies]
