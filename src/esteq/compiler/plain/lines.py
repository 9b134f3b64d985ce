"""Find and quote the line of the user's code at which something happened."""

from __future__ import annotations

import linecache
import os
import traceback
from functools import cache
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parents[2]
_NOT_THE_USERS = (
    *(str(_PACKAGE / name) for name in ("data", "compiler", "system", "api", "gmm", "dask", "_keywords.py")),
    str(Path(np.__file__).parent),
)


@cache
def is_users(filename: str) -> bool:
    """Whether a line in this file is one that the user would recognise as part of ψ."""
    return not filename.startswith(_NOT_THE_USERS) and f"-packages{os.sep}scipy" not in filename


def is_installed(filename: str) -> bool:
    """Whether a file belongs to Python or to an installed library. A built-in module has no file."""
    return not filename or "-packages" in filename or filename.startswith(os.path.dirname(os.__file__))


def quote_line(filename: str, number: int) -> str:
    text = linecache.getline(filename, number).strip()
    return f"{os.path.basename(filename)}, line {number}" + (f": `{text}`" if text else "")


def line_of(error: BaseException) -> str:
    """The innermost line of the user's code that an error passed through."""
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((quote_line(*line) for line in reversed(lines) if is_users(line[0])), "psi")
