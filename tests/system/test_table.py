"""A `Table` is some rows and columns of a frame."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from esteq.data.arrays import as_data


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_part_of_a_table_has_its_own_rows_and_columns(make):
    table = as_data(make({"a": [1.0, 2, 3, 4], "b": [5, 6, 7, 8], "text": list("wxyz")}))
    part = (
        table.replacing({"b": np.arange(4.0)}).take(slice(1, None)).take(np.array([2, 0])).select(["b", "a"])
    )
    assert table.text_columns == ["text"] and part.shape == (2, 2)
    for one in (part, pickle.loads(pickle.dumps(part))):
        assert_array_equal(one.matrix, [[3, 4], [1, 2]])
    assert_array_equal(as_data(part.native).matrix, [[8, 4], [6, 2]])


def test_a_table_outlasts_a_column_that_is_added_to_its_frame():
    frame = pd.DataFrame({"a": [1.0, 2], 7: [3.0, 4]})
    table = as_data(frame)
    frame.insert(0, "new", 0.0)
    assert_array_equal(table.matrix, [[1, 3], [2, 4]])
    assert_array_equal(table.column("7"), [3, 4])
