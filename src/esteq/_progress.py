"""A progress bar for long work, on a terminal or in a notebook and nowhere else."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DELAY = 1.0  # seconds of work before a bar appears


def _bar(label: str, total: int | None, done: int) -> Any:
    ipython = sys.modules.get("IPython")
    notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    if os.environ.get("TQDM_DISABLE") or not (notebook or (sys.stderr is not None and sys.stderr.isatty())):
        return None
    if notebook and importlib.util.find_spec("ipywidgets"):
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm  # type: ignore[assignment, unused-ignore]
    return tqdm(desc=label, total=total, initial=done, leave=False, file=sys.stdout if notebook else None)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished steps. Quick work never loads tqdm."""
    bar, done, due = None, 0, time.monotonic() + DELAY

    def advance(steps: int = 1) -> None:
        nonlocal bar, done, due
        done += steps
        if bar is not None:
            bar.update(steps)
        elif time.monotonic() > due:
            bar, due = _bar(label, total, done), float("inf")

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
