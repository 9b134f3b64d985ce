"""Going."""

from typing import Any


def well_conditioned(absorbed: Any, is_partition: bool) -> Any:
    return dict(absorbed)
