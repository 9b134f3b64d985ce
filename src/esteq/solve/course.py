"""Former names, until their last users have moved to `loop`."""

from esteq.solve.loop import Search as Course
from esteq.solve.loop import SolverFailure as Stalled

__all__ = ["Course", "Stalled"]
