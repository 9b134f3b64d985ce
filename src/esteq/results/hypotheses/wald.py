"""Wald tests of any restrictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.variance import Joint, Variance
from esteq.data.arrays import NUMERIC, Table, as_data
from esteq.data.rows import pandas_index
from esteq.errors import CovarianceError, InputError
from esteq.limits import require_memory
from esteq.linalg.matrices import or_one
from esteq.linalg.rank import equilibrate
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART, ROUNDING
from esteq.results.derived.delta import linearised
from esteq.results.hypotheses.distributions import TWO_SIDED, check_alternative
from esteq.results.hypotheses.restrictions import Restrictions
from esteq.results.hypotheses.test import Test
from esteq.results.scales.scale import Scale
from esteq.results.selection import in_order

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

# A restriction this near to a combination of the others is one: finite differences cannot tell them apart.
REDUNDANT = 1e-9
# A variance that is this share of the typical one is zero but for rounding.
NO_VARIANCE = 50 * EPS


class Hypothesis(NamedTuple):
    """q functions of the estimates, each on its working scale."""

    scale: Scale
    jacobian: Array  # (q, m), of the functions themselves
    words: str
    equated: Any = False  # whether each is the gap between two sides, and so is zero under the null
    names: Sequence[str] = ()  # those of the estimates, if each function is just one of them


def null_values(value: Any, count: int, names: Sequence[str] = ()) -> Array:
    """One for each restriction. If those are `names`, a dict or a Series is matched to them."""
    values = np.asarray(as_data(in_order(value, names, "value")))
    if values.dtype.kind not in NUMERIC or values.size not in (1, count) or not np.isfinite(values).all():
        raise InputError(
            f"value must be one number, or one for each of the {count} restrictions; got {value!r}. "
            "Give several restrictions in one list."
        )
    return np.broadcast_to(values.astype(float).ravel(), count)


def null_in_words(words: str, null: Array, equated: Any) -> str:
    """The hypothesis that some functions equal `null`. Those that are `equated` are the gaps in equations."""
    if (null * equated).any():
        raise InputError(f"{words!r} has its null value in it already, so leave value= out.")
    if np.any(equated) and not null.any():
        return words
    return f"{words} = " + ", ".join(f"{number:g}" for number in (null if np.ptp(null) else null[:1]))


def _matrix(given: Any, estimate: Estimate) -> Array:
    """Rows of weights on the parameters. Labelled weights are matched by name, and the rest are zero."""
    p, data, labels = len(estimate.params), as_data(given), None
    if isinstance(data, dict):
        labels, data = list(data), list(data.values())
    elif isinstance(data, Table):
        labels = list(data.columns)
    elif (index := pandas_index(given)) is not None and not all(isinstance(label, int) for label in index):
        labels = list(index)
    matrix = np.atleast_2d(np.asarray(data, object if isinstance(data, list) and not labels else None))
    numeric = matrix.ndim == 2 and matrix.dtype.kind in NUMERIC and np.isfinite(matrix).all()
    if numeric and labels and len(places := estimate._places(labels)) == len(labels):
        weights = np.zeros((len(matrix), p))
        weights[:, places] = matrix
        return weights
    if not numeric or labels or matrix.shape[1] != p or not len(matrix):
        raise InputError(
            "Restrictions are names, equations such as 'a = b', a function of the parameters, or a matrix "
            f"of finite numbers with one column for each of the {p} parameters; got {repr(given)[:80]}."
        )
    return matrix.astype(float)


def _linear(estimate: Estimate, matrix: Array, words: str) -> Hypothesis:
    """A row that has one estimate alone keeps that one's scale."""
    sums = Scale.of("identity", matrix @ estimate._point)
    if estimate._scale is None:
        return Hypothesis(sums, matrix, words)
    place = abs(matrix).argmax(axis=1)
    multiples = estimate._scale[place].times(matrix[np.arange(len(matrix)), place])
    return Hypothesis(multiples.where(np.count_nonzero(matrix, axis=1) == 1, sums), matrix, words)


def _selecting(estimate: Estimate, places: Any) -> Array:
    """These rows of the identity matrix."""
    m, remedy = len(estimate.params), "Select some with [...], or transform them, and test the result."
    require_memory(4 * len(places) * m, f"A test among {m:,} estimates", remedy)
    return (np.arange(m) == np.asarray(places)[:, None]).astype(float)


def _each_free(estimate: Estimate) -> Array:
    """The identity matrix, with zeros for the estimates that are fixed."""
    return _selecting(estimate, range(len(estimate.params))) * ~estimate._fixed


def _named(estimate: Estimate, places: list[int], words: str) -> Hypothesis:
    names = [estimate.names[place] for place in places]
    return _linear(estimate, _selecting(estimate, places), words)._replace(names=names)


def _hypothesis(estimate: Estimate, restrictions: Any) -> Hypothesis:
    if restrictions is None:
        return _named(estimate, np.flatnonzero(~estimate._fixed).tolist(), "every estimate")
    if callable(restrictions):
        found = linearised(estimate, restrictions, None, _each_free(estimate))
        return Hypothesis(found.scale, found.derivative, "the function given")
    texts = [restrictions] if isinstance(restrictions, str) else restrictions
    listed = np.iterable(texts) and not isinstance(texts, dict) and not hasattr(texts, "columns")
    texts = list(texts) if listed else []
    if texts and all(isinstance(item, bool | np.bool_) for item in texts):  # a mask, as in `[...]`
        places = estimate._places(restrictions)
        return _named(estimate, places, "; ".join(estimate.names[place] for place in places))
    if texts and all(isinstance(text, str) for text in texts):
        if all(text in estimate for text in texts):  # names alone, which need no derivative
            places = [place for text in texts for place in estimate._places(text)]
            return _named(estimate, places, "; ".join(texts))
        gaps = Restrictions(texts, estimate._layout, estimate.names)
        found = linearised(estimate, gaps, estimate._flat, _each_free(estimate))
        return Hypothesis(found.scale, found.derivative, "; ".join(texts), gaps.equated())
    matrix, words = _matrix(restrictions, estimate), "R @ params"
    if isinstance(restrictions, dict):  # spelled out, lest the weights be taken for null values
        words = " + ".join(f"{weight:g} * {name}" for name, weight in restrictions.items())
    return _linear(estimate, matrix, words)


def _gaps(estimate: Estimate, hypothesis: Hypothesis, null: Array) -> tuple[Array, Array]:
    """How far each function is from its null value on its working scale, and the Jacobian of that."""
    scale, own = hypothesis.scale, estimate._scale
    gaps = np.where(null == scale.null, scale.direction * scale.from_null, scale.inner - scale.working(null))
    if not np.isfinite(gaps).all():
        raise InputError(
            f"The null hypothesis ({hypothesis.words}) asks for a value that the estimate cannot take, as a "
            "ratio cannot be 0. Test a ratio against 1, or give no value to test for no effect."
        )
    jacobian = np.where(estimate._fixed, 0, hypothesis.jacobian) / scale.slope[:, None]
    if own is None:
        return gaps, jacobian
    # Two estimates on one scale are equal just where their working values are.
    for row in np.flatnonzero(scale.is_identity & (np.count_nonzero(jacobian, axis=1) == 2)):
        pair = np.flatnonzero(jacobian[row])
        two, terms = own[pair], jacobian[row, pair] * estimate._point[pair]
        alike = not (np.ptp(two.link) or np.ptp(two.low) or np.ptp(two.high) or two.is_identity.any())
        if alike and not jacobian[row].sum() and abs(terms.sum() - gaps[row]) <= ROUNDING * abs(terms).sum():
            gaps[row], jacobian[row, pair] = two.inner @ [1, -1], [1, -1] / two.slope
    return gaps, jacobian


def _independent(gaps: Array, jacobian: Array, se: Array) -> Array:
    """The restrictions that the others follow from."""
    from scipy.linalg import qr

    if not jacobian.any():
        raise InputError("The restrictions do not depend on any free parameter, so there is nothing to test.")
    if jacobian.any(axis=1).all() and np.count_nonzero(jacobian, axis=0).max() == 1:  # they share no estimate
        return np.arange(len(gaps))
    rows, columns = equilibrate(jacobian)  # so that neither parameters' nor restrictions' units decide
    _, triangle, order = qr((jacobian * columns * rows[:, None]).T, mode="economic", pivoting=True)
    rank = np.count_nonzero(abs(np.diag(triangle)) > REDUNDANT)
    kept, rest = order[:rank], order[rank:]
    mix = np.linalg.solve(triangle[:rank, :rank], triangle[:rank, rank:]).T / rows[rest, None] * rows[kept]
    if (abs(mix @ gaps[kept] - gaps[rest]) > NEGLIGIBLE_PART * (abs(mix) @ abs(gaps[kept]) + se[rest])).any():
        raise InputError(
            "The restrictions contradict one another or a fixed parameter, or repeat one another in "
            "different nonlinear forms. Give each one once."
        )
    return np.sort(kept)


def quadratic_form(gaps: Array, contrasts: Array, variance: Variance) -> tuple[float, Joint]:
    """gapsᵀ (C V Cᵀ)⁻¹ gaps and its distribution. C is made orthonormal first, which keeps the digits."""
    size = or_one(np.sqrt(abs(variance.matrix.diagonal())))
    lengths = np.linalg.norm(contrasts * size, axis=1)
    axes, triangle = np.linalg.qr((contrasts * size / lengths[:, None]).T)
    if len(gaps) <= len(size) and abs(np.diag(triangle)).min() > NO_VARIANCE:
        joint = variance.joint(axes.T / size)
        values, vectors = np.linalg.eigh(axes.T @ (variance.matrix / size / size[:, None]) @ axes)
        if values[0] > NO_VARIANCE * len(size):
            return float((vectors.T @ np.linalg.solve(triangle.T, gaps / lengths)) ** 2 @ (1 / values)), joint
    raise CovarianceError(
        f"The {variance.label} covariance of these restrictions is singular: some combination of them has "
        "no variance. Test fewer at a time."
    )


def alternative_facts(alternative: str) -> list[tuple[str, str]]:
    than = {"less": "less than", "greater": "greater than"}
    return [] if alternative == TWO_SIDED else [("Alternative", f"{than[alternative]} the null value")]


def referred(
    title: str, statistic: float, gaps: Array, joint: Joint, facts: list[tuple[str, str]], alternative: str
) -> Test:
    """The test that refers a quadratic form in some gaps to its distribution."""
    count = len(gaps)
    if (alternative := check_alternative(alternative, count)) != TWO_SIDED:
        signed, facts = float(np.copysign(statistic**0.5, gaps[0])), facts + alternative_facts(alternative)
        return Test(title, signed, 1, float(joint.df), facts, alternative=alternative)
    if np.isinf(joint.df):
        return Test(title, statistic, count, facts=facts)
    title += " (HTZ)" * (joint.name == "HTZ")
    return Test(title, joint.scale * statistic / count, count, float(joint.df), facts)


def wald(estimate: Estimate, restrictions: Any, value: Any, alternative: str = TWO_SIDED) -> Test:
    hypothesis = _hypothesis(estimate, restrictions)
    if value is None and isinstance(restrictions, dict) and len(restrictions) == 1:
        ((name, weight),) = restrictions.items()
        if abs(weight) != 1:  # as a weight it would change nothing, so it was meant as a value
            raise InputError(f"A dict holds weights. To test a value, write wald({name!r}, {weight:g}).")
    scale = hypothesis.scale
    if value is None:
        null = np.where(hypothesis.equated, 0.0, scale.null)
    else:
        null = null_values(value, len(scale.inner), hypothesis.names)
    gaps, jacobian = _gaps(estimate, hypothesis, null)
    tested = estimate._derived(gaps, jacobian)
    if tested._unknown.any():
        raise CovarianceError(f"These restrictions cannot be tested. {tested._why_unknown}")
    kept = _independent(gaps, jacobian, tested.se)
    statistic, joint = quadratic_form(gaps[kept], tested._contrast[kept], tested._variance)
    facts = [("Null", null_in_words(hypothesis.words, null, hypothesis.equated)), estimate._covariance_fact()]
    if check_alternative(alternative) != TWO_SIDED:  # even a repeated restriction may point the other way
        check_alternative(alternative, len(gaps))
    return referred("Wald test", statistic, (scale.direction * gaps)[kept], joint, facts, alternative)
