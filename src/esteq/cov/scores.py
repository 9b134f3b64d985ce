"""Old names, kept until their users have moved."""

from esteq.influence.root import require_unchanged
from esteq.influence.scores import Scores

__all__ = ["Scores", "require_unchanged"]
