"""Old names, kept until their users have moved."""

from esteq.influence.root import from_parameters, own_equations

__all__ = ["from_parameters", "own_equations"]
