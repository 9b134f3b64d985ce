"""Columns from each library keep their values and their gaps."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import esteq
from esteq.data.arrays import as_data
from esteq.errors import InputError

NUMBERS = {
    "nullable": pd.Series([1, None, 0], dtype="Int8"),
    "nullable flags": pd.Series([True, None, False], dtype="boolean"),
    "categories": pd.Series([1, None, 0], dtype="category"),
    "decimals": pd.Series([Decimal(1), None, Decimal(0)]),
    "polars": pl.Series([1, None, 0], dtype=pl.Int8),
    "polars flags": pl.Series([True, None, False]),
    "arrow": pa.array([1, None, 0]),
    "arrow dictionary": pa.array([1, None, 0]).dictionary_encode(),
    "arrow dictionary of floats": pa.array([1.0, None, 0.0]).dictionary_encode(),
    "masked": np.ma.array([1, 5, 0], mask=[0, 1, 0]),
    "list": [1, pd.NA, 0],
}
LABELS = {
    "pandas": pd.Series(["a", None]),
    "enum": pl.Series(["a", None], dtype=pl.Enum(["b", "a"])),
    "arrow dictionary": pa.array(["a", None]).dictionary_encode(),
    "masked": np.ma.array(["a", "b"], mask=[0, 1]),
    "list": ["a", np.nan],
}


@pytest.mark.parametrize("form", NUMBERS)
def test_a_gap_in_numbers_is_nan(form):
    assert_array_equal(as_data(NUMBERS[form]), np.array([1.0, np.nan, 0.0]), strict=True)


@pytest.mark.parametrize("form", LABELS)
def test_a_gap_in_labels_is_no_label(form):
    first, second = as_data(LABELS[form])
    assert first == "a" and pd.isna(second)


def test_a_list_keeps_its_masks_and_its_long_integers():
    assert_array_equal(as_data([NUMBERS["masked"], [1, 2, 3]]), [[1, np.nan, 0], [1, 2, 3]])
    assert as_data([2**60, 2**60 + 1, None]).tolist() == [2**60, 2**60 + 1, None]


def test_names_are_not_patterns():
    table = as_data(pl.DataFrame({"a": [1], "*": [2], "^a$": [3]}))
    assert table[["^a$", "*"]].tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([1j, 2], "complex"),
        (pd.Series([1j, 2]), "complex"),
        (pa.table([[1], [2]], names=["a", "a"]), "more than one column named 'a'"),
        (pd.DataFrame([[1, 2]], columns=[0, "0"]), "more than one column named '0'"),
        (pl.DataFrame({"a": pl.Series([[1, 2]], dtype=pl.Array(pl.Int64, 2))}), "does not hold numbers"),
    ],
)
def test_refusals(value, words):
    with pytest.raises(InputError, match=words):
        np.asarray(as_data(value))


def test_a_label_as_a_number_and_as_text_is_refused():
    with pytest.raises(InputError, match="labels '7' and 7"):
        esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cluster=[7, "a", "7", 8])


def test_effects_from_a_frame_of_one_column():
    def psi(y, x, t):
        r = y - t["slope"] * x - t["g"]
        return {"slope": x * r, "g": r}

    init = {"slope": 0, "g": esteq.Effects(pl.DataFrame({"g": list("aaabbb")}))}
    assert list(esteq.fit(psi, [1, 3, 4, 7, 8, 12], [0, 1, 2] * 2, init=init).effects["g"].index) == [
        "a",
        "b",
    ]
