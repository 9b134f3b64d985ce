"""With ESTEQ_TEST_SHUFFLE set to a seed, every fit here gets its rows in another order."""

import os

import numpy as np
import pytest

import esteq


@pytest.fixture(autouse=True)
def shuffled_rows(monkeypatch):
    if not (seed := os.environ.get("ESTEQ_TEST_SHUFFLE")):
        return

    def shuffling(entry):
        def call(function, *data, **options):
            # Rows that psi closes over, or that a keyword lines up with, would be left behind.
            closed = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
            is_plain = data and all(type(x) is np.ndarray and len(x) == len(data[0]) for x in data)
            if is_plain and not any(np.shape(x)[:1] == (len(data[0]),) for x in [*closed, *options.values()]):
                order = np.random.default_rng(int(seed)).permutation(len(data[0]))
                data = [x[order] for x in data]
            return entry(function, *data, **options)

        return call

    for name in ("fit", "mle", "minimize", "nls"):
        monkeypatch.setattr(esteq, name, shuffling(getattr(esteq, name)))
