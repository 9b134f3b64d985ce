"""Let a function pickle even if it is a lambda or a closure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle


class Portable(NamedTuple):
    """Unpickles as `function` itself."""

    function: Callable[..., Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)
