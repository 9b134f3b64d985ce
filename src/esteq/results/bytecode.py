"""Stored functions run only under the version of Python that compiled them. Another version would crash."""

from __future__ import annotations

import marshal
import opcode
import sys
from types import CodeType
from typing import Any

from esteq.errors import InputError

_THIS_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def reduced(code: CodeType) -> tuple[Any, ...]:
    """How to pickle code so that its version is checked before it is read."""
    return load_code, (_THIS_PYTHON, marshal.dumps(code))


def load_code(python: str, stored: bytes) -> CodeType:
    """Users' pickles call this by name, so it must never move."""
    if python != _THIS_PYTHON:
        raise _other_python(python)
    return marshal.loads(stored)


def unstamped_code(*fields: Any) -> CodeType:
    """The code of a format 1 pickle, which does not say what compiled it, from the arguments of `CodeType`."""
    instructions = next(field for field in fields if isinstance(field, bytes))
    if not _is_native(instructions):
        raise _other_python("another version of Python")
    return CodeType(*fields)


def _is_native(instructions: bytes) -> bool:
    """Whether each opcode is known here and is followed by as many empty cache entries as it has here.

    Each version since 3.11 has renumbered its opcodes or resized the caches of calls, attributes, globals,
    subscripts and comparisons. Code with none of those means the same in both versions.
    """
    caches = opcode._inline_cache_entries  # type: ignore[attr-defined]
    known, operations = {number: name for name, number in opcode.opmap.items()}, instructions[::2]
    place = 0
    while place < len(operations):
        name = known.get(operations[place], "CACHE")
        if name == "CACHE":
            return False
        size = caches.get(name, 0) if isinstance(caches, dict) else caches[operations[place]]
        if operations[place + 1 : place + 1 + size] != bytes(size):
            return False
        place += 1 + size
    return opcode.opmap["RESUME"] in operations


def _other_python(python: str) -> InputError:
    return InputError(
        f"its functions were stored as bytecode by {python}, which {_THIS_PYTHON} cannot run. Load it with the "
        "Python that stored it, or fit again here. A psi that is imported from a module has no such tie."
    )
