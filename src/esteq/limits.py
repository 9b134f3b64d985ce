"""The sizes past which esteq refuses at once, before memory runs out."""

from esteq.errors import InputError

MAX_PARAMETERS = 10_000
MAX_BYTES = 4 * 2**30  # in any one array that esteq builds for its own use


def require_memory(numbers: int, what: str, remedy: str = "Use fewer rows or parameters.") -> None:
    """Refuse to build an array of this many floats if it is past the limit."""
    if 8 * numbers > MAX_BYTES:
        raise InputError(
            f"{what} needs {8 * numbers / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB. {remedy}"
        )


def require_parameters(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(
            f"There are {count:,} parameters, and the limit is {MAX_PARAMETERS:,}: the bread, the meat and "
            "the covariance are dense square matrices. Use a smaller model."
        )
