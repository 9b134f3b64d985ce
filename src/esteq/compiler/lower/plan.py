"""Moved to `esteq.compiler.plan`."""

from esteq.compiler.plan import *  # noqa: F403
