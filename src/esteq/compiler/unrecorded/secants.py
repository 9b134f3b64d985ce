"""Check a derivative against secants, and replace it where the function moves in steps.

Rounding, an argmax on a grid and bisection have a derivative of zero wherever they have one. What the delta
method needs is the slope at the scale of the standard error, which fine steps have and coarse ones do not.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from esteq._types import Array
from esteq.errors import CovarianceError

Function = Callable[[Array], Array]

_ROUNDING = 1e-13  # relative, in a value that took some hundreds of operations
_AGREEMENT = 1e-5  # relative, between a derivative and a short secant; a lost term shows as far more
_GRID = np.linspace(-1, 1, 9)  # where a function is looked at, in standard errors
_NODES = np.linspace(-1.5, 1.5, 51)[1:-1]  # where its slope is fitted
_TAPER = np.cos(_NODES * np.pi / 3)  # Hann's window, so that it does not matter where the end steps fall
_REACHES = (1, 30, 1000)  # standard errors; the longer are for a value that is flat nearer in
_LOCAL = 1e-6  # the step of a local slope, as a share of the reach; finer steps do not spoil differences
_UNEXPLAINED = 0.02  # the share of a secant that curvature may add to the slopes at its ends
_HALVINGS = 30
_LAST_HALVINGS = 6  # over which a jump keeps its size, a slope or a cusp shrinks, and a pole grows
_FOLLOWED = 8  # values in which a jump is looked for
_COARSE = 0.1  # steps that leave a smooth curve by this share of its range have no slope to speak of


def mixture(size: int, turn: int = 1) -> Array:
    """Weights of both signs and of about unit size, with no special structure."""
    waves = np.cos(turn * np.arange(1.0, size + 1) ** 2)
    return np.sign(waves) * (0.5 + abs(waves))


@np.errstate(all="ignore")
def confirms(function: Function, at: Array, move: Array, value: Array, change: Array, size: Array) -> bool:
    """Whether `function`, which is `value` at `at`, changes by `change` over a short `move`.

    `size` is that of the terms in `value`. The second difference bounds the effect of a bend or a kink.
    """
    ahead, behind = function(at + move) - value, value - function(at - move)
    allowed = _AGREEMENT * abs(change) + abs(ahead - behind) + _ROUNDING * size
    return not (abs((ahead + behind) / 2 - change) > allowed).any()


def _is_jump(along: Callable[[float], float], low: float, high: float, slope: float) -> bool:
    """Whether the change that `slope` does not explain stays as the interval is halved."""
    below, above, changes = along(low), along(high), []
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        value, expected = along(middle), slope * (middle - low)
        if abs(value - below - expected) > abs(above - value - expected):
            high, above = middle, value
        else:
            low, below = middle, value
        changes.append(abs(above - below))
    last, earlier = changes[-1], changes[-1 - _LAST_HALVINGS]
    return bool(earlier / 2 < last < 2 * earlier and last > _ROUNDING * abs(above))


def _stepped(function: Function, at: Array, move: Array, values: Array, among: Array) -> Array:
    """Which entries jump along `move`, given their `values` on the grid."""
    if not (among & (values != values[0]).any(axis=0)).any():
        return np.zeros_like(among)
    slopes = np.array([function(at + (t + _LOCAL) * move) for t in _GRID]) - values
    slopes /= _LOCAL
    secants = np.diff(values, axis=0) / np.diff(_GRID)[:, None]
    # The secant of a continuous function lies between the slopes at its ends, at a kink too.
    excess = abs(secants - (slopes[1:] + slopes[:-1]) / 2) - abs(np.diff(slopes, axis=0))
    excess = np.nan_to_num(excess / np.fmax.reduce(abs(secants)), posinf=0)
    suspects = among & (excess > _UNEXPLAINED).any(axis=0)
    for entry in np.flatnonzero(suspects)[:_FOLLOWED]:
        start = excess[:, entry].argmax()

        def along(t: float, entry: int = entry) -> float:
            return function(at + t * move)[entry]

        if _is_jump(along, _GRID[start], _GRID[start + 1], slopes[start, entry]):
            return suspects
    return np.zeros_like(among)


def _cubic(points: Array, values: Array, weights: Array | float = 1.0) -> tuple[Array, Array]:
    """The slope at zero of the least-squares cubic through each column, and the largest residual."""
    powers, values = np.vander(points, 4, increasing=True), values - values[0]
    coefficients = (np.linalg.pinv((powers.T * weights).T) * weights) @ values
    return coefficients[1], abs(values - powers @ coefficients).max(axis=0)


@np.errstate(all="ignore")
def across_steps(function: Function, at: Array, directions: Array, local: Array) -> Array:
    """`local`, the (m, k) derivative along `directions`, with secants for the entries that move in steps.

    Each direction is about one standard error long. Where there are no steps, `local` itself is returned.
    """
    stepped, fine = np.zeros((2, len(local)), bool)
    for reach in _REACHES:
        among = np.ones(len(local), bool) if reach == 1 else ~(stepped | local.any(axis=1))
        for turn in (1, 2) if among.any() else ():
            move = reach * directions @ mixture(directions.shape[1], turn)
            values = np.array([function(at + t * move) for t in _GRID])
            stepped |= _stepped(function, at, move, values, among)
            if reach == 1:
                fine |= _cubic(_GRID, values)[1] < _COARSE * np.ptp(values, axis=0)
        if (stepped & ~(fine & (reach == 1)) & among).any():
            raise CovarianceError(
                "A function of the parameters jumps near the estimates, in steps that are not small beside "
                "the standard errors, so the delta method does not apply. Leave out the comparison or the "
                "rounding, or use a finer grid."
            )
    if not stepped.any():
        return local
    lines = (np.array([function(at + t * direction) for t in _NODES]) for direction in directions.T)
    return np.where(
        stepped[:, None], np.column_stack([_cubic(_NODES, line, _TAPER)[0] for line in lines]), local
    )
