"""A frame that psi has computed keeps its columns' labels, whether they are names or numbers."""

import numpy as np
import pandas as pd
import pytest

import esteq


@pytest.mark.parametrize("labels", [[1, 2, 3], [3, 1, 2], [1990, 2000, 2010], ["a", "b", "c"]])
def test_a_column_is_picked_by_its_label_after_arithmetic(labels):
    wide = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (25, 3)), columns=labels)

    def growth(frame):
        logs = np.log(frame)
        return logs[labels[2]] - logs[labels[0]]

    fit = esteq.fit(lambda frame, mean: growth(frame) - mean, wide, init=0)
    assert fit.nobs == 25
    assert [*fit.params, *fit.se] == pytest.approx([growth(wide).mean(), growth(wide).std(ddof=0) / 5])


def test_rows_that_differ_on_recording_are_refused_where_they_are_found_late():
    y = np.arange(20.0)
    with pytest.raises(esteq.PsiError, match="returns 10 rows, but 20"):
        esteq.fit(lambda y, m: (y[:10] if type(m).__name__ != "Traced" else y) - m, y, init=0)
