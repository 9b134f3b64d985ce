"""Choose the route for a ψ."""

from esteq._types import Array
from esteq.engine.numeric import Numeric
from esteq.engine.psi import Psi
from esteq.engine.route import Route


def choose_route(psi: Psi, beta: Array) -> Route:
    return Numeric(psi, psi.arrange(psi.blocks(beta)))
