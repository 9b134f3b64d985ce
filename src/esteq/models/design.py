"""A formula's matrices, for a user's own ψ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from esteq.api.keywords import entry_point
from esteq.combine.same_data import note_built
from esteq.errors import InputError
from esteq.limits import require_memory
from esteq.linalg.matrices import dense
from esteq.models.inputs.arguments import read
from esteq.models.inputs.sample import Form
from esteq.results.calls import snapshot_of


@entry_point
def design(
    formula: str, frame: Any, *, columns: Sequence[str] = (), at: Any = None, sparse: bool = False
) -> Any:
    """The outcome and design matrices that the models would make of a formula.

    Parameters
    ----------
    formula : str
        `"y ~ x"` gives `(y, X)`, `"y ~ x | z"` gives `(y, X, Z)` and `"~ x"` gives `X`.
    frame : pandas, polars or pyarrow frame
        Rows with missing values are dropped.
    columns : sequence of str
        Further columns, such as weights or clusters, to return last and on the same rows.
    at : dict or frame, optional
        Return the matrices alone, with the levels and knots of `frame`, for other data: a new frame, or
        the same rows with the columns in a dict set to its values.
    sparse : bool
        Return SciPy CSR arrays, whose labels are in `.columns`.

    Returns
    -------
    pandas Series and frames, whose labels name the coefficients that they multiply in ψ.

    Examples
    --------
    >>> y, X = design("y ~ g", {"y": [1, 2, 4, None], "g": ["a", "b", "b", "a"]})
    >>> X
       Intercept  g[T.b]
    0        1.0     0.0
    1        1.0     1.0
    2        1.0     1.0
    """
    import pandas as pd
    from scipy.sparse import csr_array

    if not isinstance(formula, str):
        raise InputError(f"The formula must be text, such as 'y ~ x'; got {type(formula).__name__}.")
    names = [columns] if isinstance(columns, str) else list(columns)
    roles = {f"column {name!r}": name for name in names}
    parts = {f"part {place}": None for place in range(formula.count("|"))}
    sample = read(
        formula,
        frame,
        Form(outcomes=None, binary=True),
        columns=roles,
        designs=parts,
        why_not_dask="its matrices are in memory",
    )
    assert sample.source is not None

    def labelled(X: Any, labels: Any, index: Any) -> Any:
        if sparse:
            X = csr_array(X)
            X.columns = labels
            return X
        require_memory(X.shape[0] * X.shape[1], "The design matrix", "Pass sparse=True.")
        return pd.DataFrame(dense(X), index, list(labels))

    index, designs = sample.rows.index, sample.designs.values()
    if at is not None:
        factors = [factor for d in designs for factor in d.encoding.factors]
        new = sample.source.changed(at) if isinstance(at, Mapping) else sample.source.other(at, factors)
        found = [labelled(new.matrix(d), d.labels, new.rows.index) for d in designs]
    else:
        found = [labelled(d.X, d.labels, index) for d in designs]
        if (y := sample.y) is not None:
            found.insert(
                0, pd.Series(y, index, name=sample.outcome) if y.ndim == 1 else pd.DataFrame(y, index)
            )
        for role, name in roles.items():
            values = (
                sample.columns[role] if sample.source.frame.is_text(name) else sample.source.align(name, role)
            )
            found.append(pd.Series(values, index, name=name))
    if at is None or isinstance(at, Mapping):
        note_built(found, frame, snapshot_of(frame), sample.given.n, sample.kept)
    return found[0] if len(found) == 1 else tuple(found)
