"""Rows that are dependent in space."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Meat, Sandwich
from esteq.cov.kernels import bartlett
from esteq.cov.options import one_of, positive
from esteq.cov.variance import Variance
from esteq.data.groups import cross
from esteq.errors import CovarianceError, InputError
from esteq.influence.scores import Scores
from esteq.linalg.tolerances import ROUNDING

EARTH_RADIUS = 6371.0088  # the mean, in km
PAIRS_AT_ONCE = 2_000_000  # roughly
MAX_PAIRS = 1e10  # several minutes' work
MOST_OF_THE_MAP = 0.5  # as the mean weight of a pair of places
_PREVIEW = 1000  # places, whose pairs give that mean within about 0.01
_PATCH = 4096  # places that are searched together, at most
_EVERY = 16  # one in so many of those has its pairs counted first, to split a patch that has too many
CANCELLED = "The spatial variance is zero or negative, as it can be with a wide cutoff."


class Conley(Sandwich):
    r"""Conley's covariance, for rows that are correlated up to some distance.

    The meat is $\sum_{i,j} k(d_{ij} / c)\, \psi_i \psi_j^\top$. A k-d tree finds the pairs within
    the cutoff c, so the cost follows their number.

    Parameters
    ----------
    lat, lon : column
        Latitude and longitude in degrees, or any two coordinates with `distance="euclidean"`.
    cutoff : float
        In kilometres along a great circle of the mean radius, 6,371.0088 km, or in the units of Euclidean coordinates.
    kernel : {"bartlett", "uniform"}
        Weights 1 − d/c, or 1, within the cutoff.
    distance : {"great-circle", "euclidean"}
    clip : bool
        Whether to set to zero the negative eigenvalues that either kernel can give.

    Examples
    --------
    >>> import esteq
    >>> near = esteq.cov.Conley([51.5, 51.5, 48.9, 48.9], [-0.1, -0.2, 2.3, 2.4], cutoff=50, kernel="uniform")
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cov=near).se.round(4)
    array([1.4142])
    """

    _needs_all_rows = "it pairs rows that are near in space, whichever partitions they are in"

    @checks_keywords
    def __init__(
        self,
        lat: Any,
        lon: Any,
        cutoff: float,
        *,
        kernel: str = "bartlett",
        distance: str = "great-circle",
        clip: bool = True,
    ) -> None:
        if lat is None or lon is None:
            raise InputError("Conley needs two coordinates for each row.")
        self.cutoff, self.clip = positive(cutoff, "cutoff"), bool(clip)
        self.kernel = one_of(kernel, "kernel", ("bartlett", "uniform"))
        self.distance = one_of(distance, "distance", ("great-circle", "euclidean"))
        self._hold({"lat": lat, "lon": lon})

    def meat(self, scores: Scores) -> Meat:
        from scipy.sparse import coo_array

        data, (lat, lon) = scores.data, self._columns.values()
        coordinates = lat.floats(data), lon.floats(data)
        places = cross(lat.groups(data), lon.groups(data), data.kept)
        points = np.column_stack(coordinates)[places.first_rows(data.kept)]
        reach, sphere = self.cutoff, self.distance == "great-circle"
        if sphere:
            points, reach = _on_sphere(points), 2 * np.sin(min(self.cutoff / EARTH_RADIUS, np.pi) / 2)
        if len(points) > 2 * _PREVIEW:
            self._refuse_early(points, reach)

        (totals,) = scores.totals(places)
        meat, count, mass = np.zeros((totals.shape[1],) * 2), 0, 0.0
        for rows, pairs in _neighbours(points, reach * (1 + ROUNDING)):
            weights = self._weights(pairs["v"])
            meat += totals[rows].T @ (
                coo_array((weights, (pairs["i"], pairs["j"])), (len(rows), len(points))) @ totals
            )
            count, mass = count + len(pairs), mass + weights.sum()
        self._require_local(mass / len(points) ** 2)
        description = (
            f"{'Bartlett' if self.kernel == 'bartlett' else 'uniform'} kernel, "
            f"cutoff {self.cutoff:g}{' km' if sphere else ''}, {count / len(points) - 1:.3g} neighbours on average, "
            "no small-sample factor"
        )
        variance = Variance((meat + meat.T) / 2, "Conley", description, rank=len(points) - 1)
        units = [("location", places, totals)] if places.size < data.nobs else []
        return Meat(variance, units, CANCELLED, self.clip)

    def _weights(self, chords: Array) -> Array:
        """The kernel, for pairs within the cutoff that are so far apart in a straight line."""
        if self.kernel == "uniform":
            return np.ones(len(chords))
        sphere = self.distance == "great-circle"
        return bartlett(
            (2 * EARTH_RADIUS * np.arcsin(np.minimum(chords / 2, 1)) if sphere else chords) / self.cutoff
        )

    def _require_local(self, mean_weight: float) -> None:
        if mean_weight > MOST_OF_THE_MAP:
            raise CovarianceError(
                f"A cutoff of {self.cutoff:g} covers most of the map, over which the scores sum to zero, so "
                "the errors would be far too small. Use a smaller cutoff."
            )

    def _refuse_early(self, points: Array, reach: float) -> None:
        """Refuse a cutoff that a sample of the pairs shows to be too wide, before all are summed."""
        from scipy.spatial.distance import cdist

        chords = cdist(*points[np.random.default_rng(0).integers(len(points), size=(2, _PREVIEW))])
        near = chords[chords <= reach]
        self._require_local(self._weights(near).sum() / chords.size - 1 / np.sqrt(_PREVIEW))
        if (pairs := len(near) / chords.size * len(points) ** 2) > MAX_PAIRS:
            raise InputError(
                f"About {pairs:.1g} pairs of places are within the cutoff, and the limit is {MAX_PAIRS:.0g}. "
                "Round the coordinates to a grid much finer than the cutoff, or use a smaller cutoff."
            )


def _on_sphere(degrees: Array) -> Array:
    """Points on the unit sphere, whose chords are in the same order as great circles."""
    for name, values, limit in zip(("lat", "lon"), degrees.T, (90, 360), strict=True):
        if abs(values).max() > limit:
            raise InputError(
                f"{name} reaches {values[abs(values).argmax()]:g}, but must be in degrees, within "
                f"±{limit}. Pass latitude first, or distance='euclidean' for projected coordinates."
            )
    lat, lon = np.radians(degrees).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _neighbours(points: Array, reach: float) -> Iterator[tuple[Array, Array]]:
    """Patches of points, each with the (i in the patch, j in all points, distance v) within `reach`."""
    from scipy.spatial import KDTree

    tree = KDTree(points, balanced_tree=False)
    patches = np.array_split(tree.indices, len(points) // _PATCH + 1)
    while patches:
        rows = patches.pop()
        sampled = tree.query_ball_point(points[rows[::_EVERY]], reach, return_length=True)
        if len(rows) > 1 and len(rows) * sampled.mean() > PAIRS_AT_ONCE:
            patches += np.array_split(rows, 2)
        else:
            yield rows, KDTree(points[rows]).sparse_distance_matrix(tree, reach, output_type="ndarray")
