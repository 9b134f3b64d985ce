"""Labels of any type, from any library, become whole numbers."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_vector, library
from esteq.errors import InputError


def encode(values: Any, what: str) -> Array:
    """The same whole number for the same label, and -1 for a missing one.

    Each library hashes its own labels, which is fast and loses no digit of a long integer.
    """
    source = library(values) if len(getattr(values, "shape", ())) < 2 else None
    if isinstance(values, list):
        return _encode_objects(values, what)
    if source == "pandas" and not _is_plain_number(values.dtype):
        return values.factorize()[0].astype(np.intp, copy=False)
    if source == "polars" and not values.dtype.is_float():
        polars = sys.modules["polars"]
        codes = (values.cast(polars.Categorical) if values.dtype == polars.String else values).to_physical()
        if codes.dtype.is_integer() and "128" not in str(codes.dtype) and not codes.null_count():
            return _encode_array(codes.to_numpy(), what)
        return _encode_objects(values.to_list(), what)
    if source == "pyarrow":
        if hasattr(values.type, "index_type"):  # a dictionary may repeat a label, or hold a null
            values = values.cast(values.type.value_type)
        if values.type.num_fields:
            return _encode_objects(values.to_pylist(), what)
        if str(values.type) not in ("halffloat", "float", "double"):
            values = values.combine_chunks() if hasattr(values, "chunks") else values
            return values.dictionary_encode().indices.cast("int64").fill_null(-1).to_numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values).ravel(), -1, encode(values.data, what))
    plain = isinstance(values, np.ndarray) and values.ndim == 1
    return _encode_array(values if plain else as_vector(values, what), what)


def _is_plain_number(dtype: Any) -> bool:
    """Floats of any type count, as pandas would take a NaN in a nullable column for a label."""
    return dtype.kind == "f" or (isinstance(dtype, np.dtype) and dtype.kind in "biu")


def _encode_array(values: Array, what: str) -> Array:
    kind = values.dtype.kind
    if kind in "US" and len(values) > 1000 and (codes := _encode_text(values)) is not None:
        return codes
    if kind == "O" and "pandas" in sys.modules and type(next(iter(values), None)) is str:
        return sys.modules["pandas"].factorize(values)[0]
    if kind not in "biufmM" or not len(values):
        return _encode_objects(values.tolist(), what)
    if kind in "biuf":
        low, high = values.min().item(), values.max().item()
        if abs(low) < 2**52 and high - low <= 4 * len(values):
            whole = values.astype(np.intp, copy=False)
            if kind != "f" or np.array_equal(whole, values):
                return whole - int(low)
    return np.where(values != values, -1, np.unique(values, return_inverse=True)[1])


def _encode_text(values: Array) -> Array | None:
    """Fixed-width text by way of a hash of its characters, unless two labels share one."""
    characters = np.ascontiguousarray(values).view("u4" if values.dtype.kind == "U" else "u1")
    characters = characters.reshape(len(values), -1)
    multipliers = np.random.default_rng(0).integers(2**63, size=characters.shape[1], dtype=np.uint64)
    codes = np.unique(np.einsum("ij,j->i", characters, multipliers), return_inverse=True)[1]
    examples = np.empty(codes.max() + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    return codes if np.array_equal(characters, characters[examples[codes]]) else None


def _encode_objects(values: list[Any], what: str) -> Array:
    try:
        codes = dict.fromkeys(values, -1)
    except TypeError:
        raise InputError(f"{what} must hold one label for each row, such as a number or a string.") from None
    for code, label in enumerate(codes):
        if type(label) in (str, int) or not _is_missing(label):
            codes[label] = code
    return np.fromiter(map(codes.__getitem__, values), np.intp, len(values))


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    return label is None or type(label).__name__ == "NAType" or bool(label != label)
