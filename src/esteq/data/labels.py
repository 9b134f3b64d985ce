"""Labels of any type, from any library, become whole numbers."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.data.arrays import as_vector, library
from esteq.errors import InputError

_CLOSE = 4  # whole numbers that span no more than this for each row are codes already
_EXACT_DIFFERENCES = 2**52  # floats hold every whole number up to twice this
_BETWEEN = "\0"  # separates the labels in one string, so that all are normalised at once
_INVISIBLE = "\u00ad\u200b\u2060\ufeff"  # a soft hyphen and the spaces of no width
_SPACE_IN_NUMBER = re.compile(r" (?<=\d )(?=\d)")  # which counts: "1 23" is not "12 3"


def require_distinct(labels: Sequence[Any], what: str) -> None:
    """Refuse distinct labels that differ only in spaces, a final stop, letter case or Unicode form.

    So are 7 and "7", which `read_csv` gives for a long column with some text in it.
    """
    given: list[Any] = [label for label in labels if isinstance(label, str)]
    if 0 < len(given) < len(labels):
        given += [label for label in labels if isinstance(label, Integral)]
    spellings = [*map(str, given)]
    text = _BETWEEN.join([*spellings, ""])
    if text.count(_BETWEEN) > len(spellings):
        text = _BETWEEN.join([*(label.replace(_BETWEEN, r"\0") for label in spellings), ""])
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    for character in _INVISIBLE:
        text = text.replace(character, "")
    text = _SPACE_IN_NUMBER.sub("\t", text).replace(" ", "").replace("." + _BETWEEN, _BETWEEN)
    folded = text.split(_BETWEEN)[:-1]
    if len(set(folded)) == len(folded) or is_reviving():
        return
    places: dict[str, int] = {}
    later = next(place for place, key in enumerate(folded) if places.setdefault(key, place) != place)
    pair = [str(x) if isinstance(x, str) else int(x) for x in (given[places[folded[later]]], given[later])]
    look_alike = len({unicodedata.normalize("NFC", str(label)) for label in pair}) == 1
    first, second = map(ascii if look_alike else repr, pair)
    raise InputError(
        f"{what} has the labels {first} and {second}, which may be two spellings of one. Make them the same; "
        "or, if they are meant to differ, give the column a categorical type, as with .astype('category')."
    )


def is_categorical(values: Any) -> bool:
    """Whether a column's type says that its labels are meant as they are spelt."""
    if library(values) == "pyarrow":
        return hasattr(getattr(values, "type", None), "index_type")
    return str(getattr(values, "dtype", "")).startswith(("category", "dictionary", "Categorical", "Enum"))


def encode(values: Any, what: str, *, meant: bool = False) -> Array:
    """The same whole number for the same label, and -1 for a missing one.

    Text with two spellings of a label is refused, unless those are `meant` or the column is categorical.
    """
    codes, labels = _factorise(values, what)
    if len(labels) and not (meant or is_categorical(values)):
        require_distinct(labels, what)
    return codes


def _factorise(values: Any, what: str) -> tuple[Array, Sequence[Any]]:
    """The codes, and the distinct labels if they may be text.

    Each library hashes its own labels, which is fast and loses no digit of a long integer.
    """
    source = library(values) if len(getattr(values, "shape", ())) < 2 else None
    if isinstance(values, list):
        return _factorise_objects(np.fromiter(values, object, len(values)), what)
    if source == "pandas" and not _is_plain_number(values.dtype):
        codes, labels = values.factorize()
        may_be_text = labels.dtype.kind in "OU"
        return codes.astype(np.intp, copy=False), np.asarray(labels, object).tolist() if may_be_text else ()
    if source == "polars" and not values.dtype.is_float():
        polars = sys.modules["polars"]
        is_text = values.dtype == polars.String
        codes = (values.cast(polars.Categorical) if is_text else values).to_physical()
        if codes.dtype.is_integer() and "128" not in str(codes.dtype) and not codes.null_count():
            return _encode_numbers(codes.to_numpy()), values.unique().to_list() if is_text else ()
        return _factorise(values.to_list(), what)
    if source == "pyarrow":
        if is_categorical(values):  # a dictionary may repeat a label, or hold a null
            values = values.cast(values.type.value_type)
        if values.type.num_fields:
            return _factorise(values.to_pylist(), what)
        if str(values.type) not in ("halffloat", "float", "double"):
            coded = (values.combine_chunks() if hasattr(values, "chunks") else values).dictionary_encode()
            labels = coded.dictionary.to_pylist() if "string" in str(values.type) else ()
            return coded.indices.cast("int64").fill_null(-1).to_numpy(), labels
    if isinstance(values, np.ma.MaskedArray):
        codes, labels = _factorise(values.data, what)
        return np.where(np.ma.getmaskarray(values).ravel(), -1, codes), labels
    array = values if isinstance(values, np.ndarray) and values.ndim == 1 else as_vector(values, what)
    if array.dtype.kind in "biufmM":
        return _encode_numbers(array), ()
    if array.dtype.kind == "U" and array.size and (found := _factorise_text(array)):
        return found
    return _factorise_objects(array.astype(object, copy=False), what)


def _is_plain_number(dtype: Any) -> bool:
    """Floats of any type count, as pandas would take a NaN in a nullable column for a label."""
    return dtype.kind == "f" or (isinstance(dtype, np.dtype) and dtype.kind in "biu")


def _encode_numbers(values: Array) -> Array:
    """The codes are in the order of the values."""
    if values.dtype.kind in "biuf" and len(values):
        low, high = values.min().item(), values.max().item()
        if abs(low) < _EXACT_DIFFERENCES and high - low <= _CLOSE * len(values):
            whole = values.astype(np.intp, copy=False)
            if values.dtype.kind != "f" or np.array_equal(whole, values):
                return whole - int(low)
    return np.where(values != values, -1, np.unique(values, return_inverse=True)[1])


def _factorise_text(values: Array) -> tuple[Array, list[str]] | None:
    """Hash fixed-width text as numbers, which makes no Python object for a row. None if two labels collide."""
    import pandas as pd

    characters = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), -1)
    multipliers = np.random.default_rng(0).integers(2**64, size=characters.shape[1], dtype=np.uint64)
    codes, hashes = pd.factorize(np.einsum("ij,j->i", characters, multipliers))
    examples = np.empty(len(hashes), np.intp)
    examples[codes] = np.arange(len(codes))
    if not np.array_equal(characters[examples].take(codes, axis=0), characters):
        return None
    return codes, values[examples].tolist()


def _factorise_objects(values: Array, what: str) -> tuple[Array, list[Any]]:
    import pandas as pd

    try:
        codes, distinct = pd.factorize(values)
    except TypeError:
        raise InputError(f"{what} must hold one label for each row, such as a number or a string.") from None
    labels = distinct.tolist()
    if tuple in set(map(type, labels)):  # a label made of several is missing if any of them is
        partial = np.array([isinstance(label, tuple) and any(map(pd.isna, label)) for label in labels])
        codes = np.where(partial[codes], -1, codes)
    return codes, labels
