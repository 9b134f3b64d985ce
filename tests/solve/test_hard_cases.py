"""Sixty-two hard problems, on an exact route and on the numeric one."""

import numpy as np
import pandas as pd
import pytest
from checks import unrecordable
from hard_cases import CASES

import esteq

# The cases that are refused, and the words that must name the cause. All the others are solved.
REFUSED = {
    "complete_separation": "separation",
    "quasi_separation": r"'beta\[2\]' diverges.*separation",
    "exact_collinearity": r"'beta\[1\]', 'beta\[2\]' and 'beta\[3\]'.*collinear",
    "unused_parameter": r"does not depend on parameter 'beta\[1\]'",
    "fewer_rows_than_parameters": r"singular.*fewer rows \(3\) than parameters",
    "no_root": "No root was found",
    "no_root_in_stack": "No root was found for equation 1",
    "nan_at_start": "not finite at the start.*log",
    "inf_at_start": "not finite at the start.*log",
    "nan_in_data": "NaN.* row 7",
    "inf_in_data": "infinite.* row 7",
    "nan_times_indicator": "NaN.*reaches psi",
    "nan_hidden_by_comparison": "NaN.*affects psi",
    "broadcast_to_n_by_n": "broadcast",
    "transposed_square": "no more rows than parameters",
    "already_summed": "summed",
    "series_different_order": "indexes",
    "series_different_labels": "indexes",
    "one_cluster": "only one cluster",
    "nan_cluster_ids": "missing",
    "negative_weight": "negative",
}
# A sum over rows is stacked only where psi has a record.
REFUSED_WITHOUT_RECORD = dict.fromkeys(
    ["psi_uses_mean", "psi_normalises_weights"], "depends on the other rows"
)


@pytest.mark.parametrize("disguise", [lambda psi: psi, unrecordable], ids=["exact", "numeric"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_hard_case(case, disguise):
    data = [column.copy() for column in case.data]
    given = data if case.index is None else map(pd.Series, data, case.index)
    options = {"cov": case.cov} if case.cluster is None else {"cluster": case.cluster, "cov": "CR0"}
    options["weights" if case.weight_kind == "sampling" else "freq"] = case.weights
    refused = REFUSED | REFUSED_WITHOUT_RECORD if disguise is unrecordable else REFUSED
    if case.name in refused:
        with pytest.raises(esteq.EsteqError, match=refused[case.name]):
            esteq.fit(disguise(case.psi), *given, init=case.init, **options)
    elif case.name == "leverage_one_hc3":  # only the row's own coefficient loses its error
        fit = esteq.fit(disguise(case.psi), *given, init=case.init, **options)
        assert np.isnan(fit.se).tolist() == [False, False, True]
    else:
        fit = esteq.fit(disguise(case.psi), *given, init=case.init, **options)
        assert case.accepts(fit.params, fit.se)
    assert all(a.tobytes() == b.tobytes() for a, b in zip(data, case.data, strict=True))
