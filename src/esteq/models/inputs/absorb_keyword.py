"""The keyword `absorb=`, which takes text, columns or both."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from esteq.cov.columns import MAX_COLUMNS, several

ABSORB = "absorb "  # followed by a name, the role of a column whose effects are absorbed


def to_absorb(absorb: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """What `absorb=` gives as text, and what it gives as columns, by role."""
    if absorb is None or (isinstance(absorb, list | tuple) and not absorb):
        return (), {}
    if isinstance(absorb, Mapping):
        return (), {f"{ABSORB}{key}": column for key, column in absorb.items()}
    is_list = isinstance(absorb, list | tuple) and len(absorb) <= MAX_COLUMNS
    has_column = is_list and any(np.ndim(item) for item in absorb)
    items = absorb if has_column else several("absorb", absorb).values()
    texts, columns = [], {}
    for place, item in enumerate(items, 1):
        if isinstance(item, str):
            texts.append(item)
            continue
        name = getattr(item, "name", None)
        is_named = isinstance(name, str) and name and ABSORB + name not in columns
        columns[f"{ABSORB}{name if is_named else f'factor {place}'}"] = item
    return tuple(texts), columns
