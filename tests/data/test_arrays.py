"""Columns from each library keep their values and their gaps."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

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
