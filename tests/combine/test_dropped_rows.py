"""Rows that a fit drops keep their places: in pairings, in survey designs and through pickles."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import esteq
from esteq import InputError, stack
from esteq.cov import HAC, Survey

N = 120
rng = np.random.default_rng(0)
df = pd.DataFrame(rng.normal(size=(N, 3)), rng.permutation(N) * 2, ["x", "z", "e"])
df["y"], df["w"], df["psu"] = df.x + df.z + df.e, rng.uniform(1, 2, N), np.arange(N) % 12
df["stratum"], df["a"] = df.psu % 3, 1 * (df.y > 0)
df["gappy"] = df.x.where((df.psu > 2) & (rng.random(N) < 0.9))  # three PSUs have no complete row
DESIGN = Survey(strata="stratum", psu="psu")
whole = esteq.ols("y ~ z", df)


def loaded(result):
    return pickle.loads(pickle.dumps(result))


def theirs(**options):
    return esteq.sandwich(smf.wls("y ~ gappy", df, weights=df.w).fit(), **options)


def ours(**options):
    return esteq.ols("y ~ gappy", df, weights="w", **options)


@pytest.mark.parametrize("options", [{}, {"cluster": "psu"}, {"cov": DESIGN}], ids=str)
def test_another_librarys_model_is_as_our_own(options):
    expected = stack({"a": ours(**options), "b": whole})
    assert_allclose(theirs(**options).cov, ours(**options).cov)
    assert_allclose(stack({"a": theirs(**options), "b": whole}).cov, expected.cov)
    assert_allclose(stack({"a": loaded(theirs(**options)), "b": whole}, units="rows").cov, expected.cov)
    again = loaded(stack({"a": theirs(**options), "b": whole}))
    assert_allclose(again.with_cov("HC1").cov, expected.with_cov("HC1").cov)
    assert_allclose(again.with_cov(cluster=df.psu).cov, expected.with_cov(cluster="psu").cov)


def test_an_unconditional_average_keeps_the_design_and_pickles():
    def average(formula, frame, **options):
        fit = esteq.glm(formula, frame, family="binomial", weights="w", **options)
        return fit.average_prediction(unconditional=True)

    expected = average("a ~ x", df.assign(w=df.w * df.gappy.notna()), cov=DESIGN)
    for found in (
        average("a ~ gappy", df, cov=DESIGN),
        average("a ~ x", df, subset=df.gappy.notna(), cov=DESIGN),
        loaded(stack({"a": average("a ~ gappy", df), "b": ours()})).with_cov(Survey(df.stratum, df.psu))["a"],
    ):
        assert_allclose([found.se, found.df], [expected.se, expected.df])


@pytest.mark.parametrize("frame", [df, df.reset_index(drop=True), {name: df[name].to_numpy() for name in df}])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_matrices_of_a_frame_pair_with_it(frame, sparse):
    def of_matrices(formula):
        return esteq.ols(*esteq.design(formula, frame, sparse=sparse))

    expected = stack({"a": esteq.ols("y ~ gappy", df), "b": whole}).cov
    columns = esteq.ols(frame["y"], np.column_stack([np.ones(N), df.z]))
    for other in (esteq.ols("y ~ z", frame), of_matrices("y ~ z"), columns):
        both = stack({"a": of_matrices("y ~ gappy"), "b": other})
        assert_allclose(both.cov, expected)
    assert_allclose(loaded(both).with_cov("HC0").cov, expected)


def test_a_first_step_is_given_to_the_matrices_of_its_frame():
    def second(**options):
        y, X = esteq.design("y ~ gappy", df)
        return esteq.fit(
            lambda y, X, t: y - X @ t["first"] - t["m"],
            y,
            X,
            init={"m": 0},
            given={"first": whole},
            **options,
        )

    assert_allclose(second(cluster="psu").se, second(cluster="psu", units="rows").se)
    assert_allclose(second().se, second(units="rows").se)


def test_matrices_are_not_paired_once_their_rows_or_the_frames_have_moved():
    frame = df.reset_index(drop=True)
    y, X = esteq.design("y ~ x", frame)
    with pytest.raises(InputError, match="not fitted to the same data"):
        stack({"a": esteq.ols(y, X), "b": esteq.ols("y ~ z", frame.copy())})
    frame.sort_values("z", inplace=True, ignore_index=True)
    with pytest.raises(InputError, match="reordered"):
        stack({"a": esteq.ols(y, X), "b": esteq.ols("y ~ z", frame)})
    X = esteq.design("~ x", frame)
    X.sort_values("x", inplace=True, ignore_index=True)
    with pytest.raises(InputError, match="not fitted to the same data"):
        stack({"a": esteq.ols(rng.normal(size=N), X), "b": esteq.ols("y ~ z", frame)})


def test_a_sample_that_was_numbered_again_is_not_paired_by_label():
    frame = df.reset_index(drop=True)
    every = esteq.ols("y ~ z", frame)
    with pytest.raises(InputError, match="reset_index"):
        stack({"a": every, "b": esteq.ols("y ~ x", frame.dropna(ignore_index=True))}, units="rows")
    head = esteq.ols("y ~ x", frame.head(70).assign(e=0.0))
    expected = stack({"a": every, "b": esteq.ols("y ~ x", frame, subset=frame.index < 70)})
    assert_allclose(stack({"a": every, "b": head}, units="rows").cov, expected.cov)


def test_pyfixest_needs_the_design_of_the_rows_that_it_dropped():
    model = pytest.importorskip("pyfixest").feols("y ~ gappy", df, weights="w")
    assert_allclose(esteq.sandwich(model, cov=Survey(df.stratum, df.psu)).se, ours(cov=DESIGN).se)
    with pytest.raises(InputError, match="whole frame"):
        esteq.sandwich(model, cov=DESIGN)


def test_matrices_keep_their_frames_order_in_time():
    others = {"b": whole, "c": esteq.ols("a ~ z", df)}
    built, direct = esteq.ols(*esteq.design("y ~ gappy", df)), esteq.ols("y ~ gappy", df)
    assert_allclose(*(stack({"a": fit, **others}, cov=HAC(lags=2)).cov for fit in (built, direct)))
