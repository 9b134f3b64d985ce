"""The old home of `columns`."""

from esteq.models.columns import dense_design, positive, take

__all__ = ["dense_design", "positive", "take"]
