"""A model's arguments, when they are Dask's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from esteq.cov.base import Covariance
from esteq.dask.models.absorbed import read_with_effects
from esteq.dask.models.reading import read_partitions
from esteq.errors import InputError
from esteq.models.inputs.absorb_keyword import ABSORB
from esteq.models.inputs.sample import Sample


def read_rows(
    y: Any,
    X: Any,
    designs: Mapping[str, Any],
    given: Mapping[str, Any],
    covariance: Covariance | None,
    *,
    effects: Sequence[str],
    written: Any,
    subset: Any,
    on_disk: bool,
    learnt: Any,
    **options: Any,
) -> Sample:
    """For `models.inputs.arguments.read`, to which each partition is then handed with these `options`."""
    if subset is not None:
        raise InputError(
            "subset= needs data in memory. Filter the Dask frame first; or, for a survey's domain, give "
            "the other rows a weight of zero."
        )
    has_effects = effects or any(role.startswith(ABSORB) for role in given)
    read = partial(read_with_effects, effects) if has_effects else read_partitions
    sample = read(y, X, given, designs, covariance, **options)
    return replace(sample, source=sample.source and replace(sample.source, formula=written))
