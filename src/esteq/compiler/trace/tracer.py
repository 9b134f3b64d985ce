"""Moved to `esteq.compiler.tracer`."""

from esteq.compiler.tracer import *  # noqa: F403
