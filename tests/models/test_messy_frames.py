"""Every model gives the clean result on a frame that is shuffled, has gaps and other rows, in any library."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import esteq

N = 600
MODELS = {
    "ols": lambda d, **o: esteq.ols("y ~ x * g", d, **o).marginal_effects(by="a", unconditional=True),
    "glm": lambda d, **o: esteq.glm("died ~ x + g", d, family="binomial", **o).average_prediction(
        {"x": 1}, by="g"
    ),
    "iv": lambda d, **o: esteq.iv("y ~ g + [a ~ x]", d, **o),
    "gee": lambda d, **o: esteq.gee("y ~ x + g", d, correlation="exchangeable", **o),
    "cox": lambda d, **o: esteq.cox("Surv(t, died == 'yes') ~ x", d, strata=["g", "a"], **o).survival(
        0.2, {"a": [0, 1]}, over="x > 0"
    ),
    "survival": lambda d, **o: esteq.survival("Surv(t, died) ~ g + I(x > 0)", d, censored="no", **o).at(0.2),
    "ate": lambda d, **o: esteq.ate("y ~ x", d, treatment="g", by="a", **o)["difference"],
}


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)
    clean = pd.DataFrame({"x": rng.normal(size=N), "g": rng.choice(list("pqr"), N), "id": np.arange(N) // 4})
    clean = clean.assign(
        a=1 * (clean.x + rng.normal(size=N) > 0), t=rng.exponential(size=N), w=1 + clean.id % 3
    )
    clean = clean.assign(y=clean.x + rng.normal(size=N), died=rng.choice(["no", "yes"], N), used=True)
    others = [
        clean[:30].assign(x=np.nan),
        clean[30:60].assign(g=None),
        clean[60:90].assign(g="s", used=False),
    ]
    messy = pd.concat([clean, *others, clean[90:99].assign(x=np.nan, a=np.nan)]).sample(
        frac=1, random_state=0
    )
    return clean, messy


@pytest.mark.parametrize("library", [pd.DataFrame.convert_dtypes, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_messy_frame_gives_the_clean_result(frames, model, library):
    expected = model(frames[0], cluster="id", weights="w")
    found = model(library(frames[1]), cluster="id", weights="w", subset="used")
    assert found.names == expected.names
    assert_allclose([found.params, found.se], [expected.params, expected.se], rtol=1e-6, atol=1e-9)


def test_many_groups_have_the_effects_of_separate_studies(frames):
    frame = frames[0].assign(site=np.arange(N) % 12)
    fit = esteq.ate("y ~ t", frame, treatment="a", by="site")["difference"]
    apart = [esteq.ate("y ~ t", rows, treatment="a")[0] for _, rows in frame.groupby("site")]
    assert_allclose([fit.params, fit.se], np.hstack([[one.params, one.se] for one in apart]), rtol=1e-6)
