"""Version 0.1 pickled the frames in `fit.data` as a call to `as_data` here."""

from esteq.data.arrays import as_data

__all__ = ["as_data"]
