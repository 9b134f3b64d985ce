"""Find a root."""

import numpy as np

from esteq._types import Array
from esteq.engine.system import System
from esteq.errors import ConvergenceError
from esteq.solve.root import Root


def solve(system: System, start: Array, names: tuple[str, ...]) -> Root:
    """The verified root nearest to `start`."""
    beta = start
    for iteration in range(100):
        total, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
        inverse = np.linalg.inv(-jacobian)
        step = inverse @ total
        se = np.sqrt(abs(np.diag(inverse @ meat @ inverse.T))) + 1e-300
        if (abs(step) <= 1e-9 * se).all():
            return Root(system, beta, names, total, -jacobian, inverse, meat, iteration)
        move = step if system.right is None else system.right @ step
        for _ in range(40):
            if np.linalg.norm(inverse @ system.total(beta + move) / se) < np.linalg.norm(step / se):
                break
            move = move / 2
        beta = beta + move
    raise ConvergenceError("No root was found.", [beta])
