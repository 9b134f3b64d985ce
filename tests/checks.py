"""Plain computations to test the engine against. They use nothing of esteq's but the result."""

import numpy as np
from numpy.testing import assert_allclose


def unrecordable(psi):
    """The same ψ, forced onto the numeric route."""

    def hidden(*arguments):
        beta = arguments[-1]
        while isinstance(beta, dict):
            beta = next(iter(beta.values()))
        float(np.ravel(beta)[0])
        return psi(*arguments)

    return hidden


def slopes(function, at, step=1e-3):
    """The Jacobian by a five-point rule, with the parameters along the last axis."""
    moves = step * np.eye(len(at))
    columns = [
        (8 * (function(at + h) - function(at - h)) - function(at + 2 * h) + function(at - 2 * h))
        / (12 * step)
        for h in moves
    ]
    return np.stack(columns, axis=-1)


def assert_is_sandwich(fit, rows, rtol=1e-7, step=1e-4):
    """`fit` solves `rows(beta)`, an (n, p) array, and has its plain sandwich."""
    scores = rows(fit.params.copy())
    influence = np.linalg.solve(slopes(lambda beta: rows(beta).sum(axis=0), fit.params, step), scores.T)
    se = np.linalg.norm(influence, axis=1)
    assert (abs(influence.sum(axis=1)) <= 1e-6 * se + 1e-12).all()
    assert_allclose(fit.se, se, rtol=rtol, atol=1e-12)
