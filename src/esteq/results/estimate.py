"""Estimates with their covariance, and all that follows from those two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array, Shape
from esteq.compiler.delta import linearise
from esteq.cov.variance import Variance, quadratic
from esteq.data.arrays import read_only
from esteq.data.params import Layout, Part
from esteq.errors import CovarianceError, InputError, listing
from esteq.limits import require_memory
from esteq.results.coefficients import coefficient_sheet
from esteq.results.distributions import check_level, critical, two_sided
from esteq.results.frozen import Frozen
from esteq.results.sheet import MOST_ROWS, Displayed, Sheet
from esteq.results.simultaneous import pointwise_alpha
from esteq.results.test import Test
from esteq.results.wald import wald

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Estimate(Frozen, Displayed, kind="Estimate"):
    """Some estimates and their covariance. Immutable; made by a fit, `transform` or `[...]`.

    Attributes
    ----------
    params : ndarray of shape (m,)
        The estimates.

    Examples
    --------
    >>> import esteq
    >>> fit = esteq.fit(lambda y, t: y - t["mean"], [1, 2, 4, 7], init={"mean": 0})
    >>> fit["mean"].conf_int().round(3)
    array([[1.255, 5.745]])
    """

    # The covariance is kept as `_contrast @ _variance.matrix @ _contrast.T`. Multiplying that out first
    # would cost contrasts of an ill-conditioned fit their digits, and m predictions m² numbers.
    params: Array
    _contrast: Array  # (m, k): the derivative of the estimates along the root's directions
    _errors: Variance | str  # or the reason why there are none
    _layout: Layout
    _labels: Any  # the names, in any sequence; None to make them from the layout
    _title: str = "Estimates"
    _notes: tuple[str, ...] = ()
    _noise: Array | None = None  # a further variance for each estimate, independent of all else

    __iter__ = None

    def __init__(self) -> None:
        raise TypeError("An Estimate comes from a fit, or from its transform(f) or [name].")

    def _derived(
        self,
        value: Array,
        jacobian: Array,
        names: Any = None,
        *,
        title: str = "Estimates",
        notes: Sequence[str] = (),
        noise: Array | None = None,
        layout: Layout | None = None,
    ) -> Estimate:
        """The estimate of a function of these parameters, from its value (m,) and Jacobian (m, p)."""
        contrast, errors = jacobian @ self._contrast, self._errors
        if self._noise is not None:
            require_memory(len(jacobian) ** 2, f"The covariance of {len(jacobian):,} estimates")
            known = self._variance
            matrix = contrast @ known.matrix @ contrast.T + (jacobian * self._noise) @ jacobian.T
            contrast, errors = np.eye(len(matrix)), Variance(matrix, known.label, known.description, known.df)
        return _estimate(
            value, layout, _contrast=contrast, _errors=errors, _labels=names, _title=title,
            _notes=(*self._caveats(), *notes), _noise=noise,
        )  # fmt: skip

    def _caveats(self) -> tuple[str, ...]:
        """The notes that also hold for whatever is derived from these estimates."""
        return self._notes

    def _require_errors(self) -> Variance:
        if isinstance(self._errors, str):
            raise CovarianceError(self._errors)
        return self._errors

    @property
    def _variance(self) -> Variance:
        return self._require_errors()

    @cached_property
    def _fixed(self) -> Array:
        moves = np.asarray(self._contrast.any(axis=1))
        return ~moves if self._noise is None else ~moves & (self._noise == 0)

    @cached_property
    def _unknown(self) -> Array:
        """Which estimates have their errors withheld by the covariance."""
        return self._variance.withheld(self._contrast)

    @property
    def _why_unknown(self) -> str:
        return self._variance.why(self._contrast)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each estimate."""
        return self._layout.names(stem="value") if self._labels is None else tuple(map(str, self._labels))

    @cached_property
    def se(self) -> Array:
        """The standard errors. Zero for a fixed parameter; NaN for one that the covariance cannot reach."""
        variance = self._variance
        squares = quadratic(self._contrast, variance.matrix)
        se = np.sqrt(np.maximum(squares if self._noise is None else squares + self._noise, 0))
        if variance.blind:
            se[self._unknown] = np.nan
        return read_only(se)

    @cached_property
    def cov(self) -> Array:
        """The covariance matrix of the estimates."""
        m = len(self.params)
        require_memory(m * m, f"The covariance of {m:,} estimates", "Use .se, or select some with [...].")
        cov = self._contrast @ self._variance.matrix @ self._contrast.T
        cov = (cov + cov.T) / 2
        if self._noise is not None:
            cov[np.diag_indices(m)] += self._noise
        cov[self._unknown] = cov[:, self._unknown] = np.nan
        return read_only(cov)

    @cached_property
    def df(self) -> Array:
        """The degrees of freedom of each estimate's t distribution; infinite for the normal."""
        return read_only(self._variance.dfs(self._contrast))

    @cached_property
    def statistic(self) -> Array:
        """Each estimate over its standard error: z or t. NaN for a fixed parameter."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return read_only(np.where(self._fixed, np.nan, self.params / self.se))

    @cached_property
    def pvalues(self) -> Array:
        """Two-sided p-values against zero."""
        return read_only(two_sided(self.statistic, self.df))

    @checks_keywords
    def conf_int(self, level: float = 0.95, simultaneous: bool = False) -> Array:
        """Confidence intervals, as an (m, 2) array of lower and upper limits.

        With `simultaneous`, they are sup-t intervals, which cover all m targets at once with
        probability `level`. Their critical value is simulated from a fixed seed.
        """
        alpha = 1 - check_level(level)
        if simultaneous and (told := self.se > 0).any():
            df = self.df[told].max() if np.ptp(1 / self.df[told]) == 0 else np.inf
            noise = None if self._noise is None else self._noise[told]
            alpha = pointwise_alpha(self._contrast[told], self._variance.matrix, noise, df, level)
        reach = np.where(self._fixed, 0, critical(alpha, self.df) * self.se)
        return np.column_stack([self.params - reach, self.params + reach])

    @checks_keywords
    def transform(self, f: Callable[[Any], Any], *, names: Sequence[str] | None = None) -> Estimate:
        r"""A function of the parameters, with the delta method's covariance $J V J^\top$.

        Parameters
        ----------
        f : callable
            Gets the parameters in the structure of `init`; a vector also answers to `b["name"]`.
            Returns a number, an array or a dict of those.
        names : sequence of str, optional
            A name for each value.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0)
        >>> fit.transform(np.log).se.round(4)
        array([0.3273])
        """
        whole = isinstance(f, np.ufunc) and self._layout.parts[0].path
        value, jacobian, layout = self._linearised(f, self._flat if whole else None)
        if names is not None:
            names = layout.names(names)
        elif isinstance(f, np.ufunc) and value.shape == self.params.shape:
            names = [f"{f.__name__}({name})" for name in self.names]
        return self._derived(value, jacobian, names, layout=layout, title="Delta method")

    @checks_keywords
    def wald(self, restrictions: Any = None, value: Any = 0) -> Test:
        r"""Test $g(\beta)$ = `value` by $W = d^\top (J V J^\top)^{-1} d$, where d is the gap.

        W is χ² where the covariance's reference is normal. Otherwise W/q is referred to F, with the
        covariance's degrees of freedom (for CR2, the HTZ test). Redundant restrictions are dropped.

        Parameters
        ----------
        restrictions
            A name or key of `init`; an equation such as `"a = 2 * b"`; a list of those; a matrix with a
            column for each parameter; a dict of weights by name; or a function, as for `transform`.
            By default, every free parameter.
        value : float or array
            What the restrictions equal under the null hypothesis.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.fit(lambda y, t: y - t["mean"], [1, 2, 4, 7], init={"mean": 0})
        >>> round(fit.wald("mean = 1").pvalue, 4)
        0.0291
        """
        return wald(self, restrictions, value)

    @checks_keywords
    def plot(
        self,
        x: Any = None,
        *,
        ax: Axes | None = None,
        level: float = 0.95,
        simultaneous: bool = True,
        label: str | None = None,
    ) -> Axes:
        """Plot the estimates with their intervals on `ax`, or on new axes, and return the axes.

        Given `x`, a value for each estimate, plot them as a curve with its band, which `label` names.
        """
        from esteq.results import plots

        if type(x).__module__.startswith("matplotlib"):
            x, ax = None, x
        if x is None:
            return plots.coefficients(self, ax, level, simultaneous)
        return plots.curve(self, x, ax, level, simultaneous, label)

    @property
    def _flat(self) -> Layout:
        return _one_array(self.params.shape)

    def _linearised(
        self, f: Callable[[Any], Any], layout: Layout | None = None
    ) -> tuple[Array, Array, Layout]:
        if not callable(f):
            raise InputError(f"Give a function of the parameters, such as lambda b: b[0] / b[1]; got {f!r}.")
        part = self._layout.parts[0]
        if layout is None and not part.path and len(part.shape) == 1 and part.labels is None:
            layout = Layout((replace(part, labels=self.names),))
        se = np.zeros(len(self.params)) if isinstance(self._errors, str) else np.nan_to_num(self.se)
        value, jacobian, returned = linearise(f, layout or self._layout, self.params.copy(), se)
        jacobian = np.where(self._fixed, 0, jacobian)
        if not (smooth := np.isfinite(jacobian).all(axis=0)).all():
            raise CovarianceError(
                f"The function has no finite derivative in {listing(np.array(self.names)[~smooth])} at the "
                "estimates, so the delta method does not apply."
            )
        return value, jacobian, returned

    def _places(self, key: Any) -> list[int]:
        if isinstance(key, slice):
            places = list(range(len(self.params))[key])
        elif isinstance(key, int | np.integer):
            places = self._layout.locate(key, ())
        elif isinstance(key, str) or not np.iterable(key):
            places = self._layout.locate(key, self.names)
        elif (mask := np.asarray(list(key), object)).size and all(
            isinstance(k, bool | np.bool_) for k in key
        ):
            if mask.shape != self.params.shape:
                raise InputError(f"The mask has {mask.size} entries, for {len(self.params)} estimates.")
            places = np.flatnonzero(mask).tolist()
        else:
            places = list(dict.fromkeys(place for item in key for place in self._places(item)))
        if not places:
            raise InputError(f"{key!r} selects no estimates.")
        return places

    def __getitem__(self, key: Any) -> Estimate:
        """Some of the estimates, by name, key of `init`, position, slice or mask, or a list of those."""
        places = self._places(key)
        named = self.names if self._labels is None else self._labels
        return _estimate(
            self.params[places],
            self._sublayout(key, len(places)),
            _contrast=self._contrast[places],
            _errors=self._errors,
            _labels=[named[place] for place in places],
            _title=self._title,
            _notes=self._caveats(),
            _noise=None if self._noise is None else self._noise[places],
        )

    def _sublayout(self, key: Any, size: int) -> Layout | None:
        """The structure that `key` has in `init`, so that `transform` sees the same one."""
        if isinstance(key, str):
            parts = [part for part in self._layout.parts if part.path[:1] == (key,)]
            if parts and parts[-1].span.stop - parts[0].start == size:
                start = parts[0].start
                return Layout(tuple(replace(p, path=p.path[1:], start=p.start - start) for p in parts))
        single = size == 1 and isinstance(key, str | int | np.integer)
        return _one_array(()) if single else None

    def __contains__(self, name: object) -> bool:
        return name in self.names or any(part.path[:1] == (name,) for part in self._layout.parts)

    def __float__(self) -> float:
        if len(self.params) != 1:
            raise TypeError(f"There are {len(self.params)} estimates. Select one with [...] first.")
        return float(self.params[0])

    @checks_keywords
    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A pandas frame, indexed by name: estimate, se, statistic, df, pvalue, lower and upper."""
        import pandas as pd

        lower, upper = self.conf_int(level).T
        columns = {"estimate": self.params, "se": self.se, "statistic": self.statistic, "df": self.df}
        return pd.DataFrame(
            {**columns, "pvalue": self.pvalues, "lower": lower, "upper": upper}, list(self.names)
        )

    @checks_keywords
    def summary(self, level: float = 0.95) -> Sheet:
        """The display, with every row however many there are, and intervals at this level."""
        return coefficient_sheet(self, level, None)

    def _covariance_fact(self) -> tuple[str, str]:
        if isinstance(self._errors, str):
            return "Covariance", f"withheld. {self._errors}"
        label, description = self._errors.label, self._errors.description
        return "Covariance", description if description.startswith(label) else f"{label}: {description}"

    def _facts(self) -> list[tuple[str, str]]:
        """The labelled lines under the table."""
        return [self._covariance_fact()]

    def _variance_notes(self) -> list[str]:
        if isinstance(self._errors, str):
            return []
        return [
            *self._errors.notes,
            *[f"Some errors are withheld. {self._why_unknown}"] * bool(self._unknown.any()),
        ]

    def _sheet(self) -> Sheet:
        return coefficient_sheet(self, 0.95, MOST_ROWS)

    def _plain(self) -> dict[str, Any]:
        return {
            "params": self.params,
            "contrast": self._contrast,
            "noise": self._noise,
            "errors": self._errors if isinstance(self._errors, str) else self._errors.plain(),
            "layout": [(part.path, part.start, part.shape, part.labels) for part in self._layout.parts],
            "names": self.names,
            "title": self._title,
            "notes": self._notes,
        }

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        errors = plain["errors"]
        return cls._of(
            params=plain["params"],
            _contrast=plain["contrast"],
            _noise=plain["noise"],
            _errors=errors if isinstance(errors, str) else Variance.from_plain(errors),
            _layout=Layout(tuple(Part(*part) for part in plain["layout"])),
            _labels=plain["names"],
            _title=plain["title"],
            _notes=plain["notes"],
        )


def _one_array(shape: Shape) -> Layout:
    return Layout((Part((), 0, shape),))


def _estimate(value: Array, layout: Layout | None, **state: Any) -> Estimate:
    params = read_only(np.array(value, float, ndmin=1))
    return Estimate._of(params=params, _layout=layout or _one_array(params.shape), **state)
