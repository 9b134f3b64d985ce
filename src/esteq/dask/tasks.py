"""Hand one task for each partition to Dask's current scheduler, and add up the results on the workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import dask
from dask.callbacks import Callback

from esteq._progress import progress
from esteq.system.pool import add

_FAN_IN = 8  # results that one task adds


@dataclass(frozen=True)
class Failure:
    """An error as a result. The first partition's is raised, whichever worker finishes first."""

    error: Exception


def _added(*results: Any) -> Any:
    present = [result for result in results if result is not None]
    failure = next((result for result in present if isinstance(result, Failure)), None)
    return failure or (reduce(add, present) if present else None)


def add_up(tasks: Sequence[Any], label: str) -> Any:
    """The sum of the delayed results that are not None, taken in a fixed order."""

    def level(items: Sequence[Any]) -> list[Any]:
        added = dask.delayed(_added, name="esteq-add", pure=False)
        return [added(*items[at : at + _FAN_IN]) for at in range(0, len(items), _FAN_IN)]

    top = steps = level(tasks)
    while len(top) > 1:
        top = level(top)
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    with progress(label, len(steps)) as advance:
        if hasattr(client, "futures"):
            result = _on_cluster(client, top[0], steps, advance)
        else:
            keys = {step.key for step in steps}
            watch = None, None, None, lambda key, *_: advance(int(key in keys)), None  # after each task
            (result,) = dask.compute(top[0], callbacks=[*Callback.active, watch])
    if isinstance(result, Failure):
        raise result.error
    return result


def _on_cluster(client: Any, total: Any, steps: list[Any], advance: Callable[[int], None]) -> Any:
    from distributed import as_completed

    if len(steps) == 1:
        return client.compute(total).result()
    future, *watched = client.compute([total, *steps])
    finished = as_completed(watched)
    del watched  # so that each partial sum is freed once it has been added
    for _ in finished:
        advance(1)
    return future.result()
