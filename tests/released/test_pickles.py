"""What users store opens, whole, in every later release.

`format-1.pickle` holds `made()` as the first release stored it. Never write it again: add a file for a new format.
"""

import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import esteq
from esteq import equations
from esteq.cov import HAC, Bootstrap, Cluster, Conley, DriscollKraay, Jackknife, Survey

rows = np.arange(24)
x, z, site = np.sin(rows), np.cos(rows**2), rows % 6
y = np.exp(x / 2 + np.cos(rows**3) / 3)
X = np.column_stack([x**0, x])
DATA = {"y": y, "x": x, "z": z, "site": site, "rare": rows == 3}
STORED = Path(__file__).with_name("format-1.pickle").read_bytes()


def made():
    """No function is stored by value, as that would tie the file to one version of Python."""
    ols = esteq.ols("y ~ x", DATA)
    return {
        "ols": ols.with_cov(cluster="site").with_cov("CR2"),
        "withheld": esteq.glm("y ~ x + rare", DATA, family="poisson"),
        "psi": esteq.fit(partial(equations.glm, family="poisson"), y, X, init=[0, 0], cov=HAC(2)),
        "gmm": esteq.gmm(equations.iv, y, X, np.column_stack([X, z]), init=[0, 0], windmeijer=False),
        "prediction": ols.predict({"x": [0, 1]}, interval="observation"),
        "comparison": ols.compare(),
        "test": ols.wald("x"),
        "table": esteq.table(ols),
    }


def again(result):
    return pickle.loads(pickle.dumps(result))


def test_the_first_format_opens_whole():
    old, new = pickle.loads(STORED), made()
    for name in ("ols", "withheld", "psi", "gmm", "prediction"):
        assert_allclose(old[name].to_frame(), new[name].to_frame(), 1e-7)
    for name in ("ols", "withheld", "psi", "gmm"):
        assert_allclose(old[name].with_cov("HC1").cov, new[name].with_cov("HC1").cov, 1e-7)
    assert "R²" in str(old["ols"]) and "row 3" in str(old["withheld"])
    assert_allclose(old["ols"].with_cov("CR3").predict().se, new["ols"].with_cov("CR3").predict().se, 1e-7)
    assert_allclose(old["gmm"].j_test().pvalue, new["gmm"].j_test().pvalue, 1e-7)
    assert_allclose(old["comparison"].to_frame(), new["comparison"].to_frame(), 1e-7)
    assert str(old["test"]) == str(new["test"]) and old["table"].to_latex() == new["table"].to_latex()


def test_a_pickle_names_nothing_that_may_move():
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    stacked = esteq.sandwich(esteq.score(lambda y, b: (y - b) ** 2), y, at=y.mean())
    units = esteq.fit(esteq.rowwise(lambda y, b: (y - b).sum(), by=site), y, init=0)
    framed = esteq.ols("y ~ x", DATA)
    results = [*made().values(), stacked, units, esteq.fit(equations.ols, *framed.data, init=[0, 0])]
    for result in Reader(io.BytesIO(pickle.dumps(results))).load():
        if isinstance(result, esteq.Fit):
            Reader(io.BytesIO(result._plain()["call"])).load()
            assert result.scores.size
    ours = {name.removeprefix("esteq.results.") for name in named if name.startswith("esteq")}
    assert ours == {"frozen.load", "calls.public", "calls.made", "bytecode.load_code"}


@pytest.mark.parametrize(
    "cov",
    [
        Cluster(site, rows % 5, kind="CR0", clip=False),
        HAC(kernel="parzen", time=rows[::-1], prewhite=True, adjust=True, importance=[0, 1]),
        DriscollKraay(site, 1),
        Conley(x, z, 0.3, kernel="uniform", distance="euclidean"),
        Survey(rows % 2, [site, rows], [np.full(24, 9), np.full(24, 5)]),
        Survey(fpc=40),
        Jackknife(site, center="estimate"),
        Bootstrap(9, "wild", cluster=site),
    ],
    ids=repr,
)
def test_a_covariance_is_made_again_with_all_its_options(cov):
    fit = esteq.ols(y, X).with_cov(cov)
    loaded = again(fit)
    assert str(loaded) == str(fit) == str(loaded.with_cov(loaded._covariance))


def test_the_numbers_need_no_call(monkeypatch):
    fit = made()["ols"]
    loaded = again(again(fit))
    monkeypatch.delattr(esteq, "ols")
    assert str(loaded) == str(fit) and str(esteq.table(loaded)) == str(esteq.table(fit))
    assert loaded.wald().pvalue == fit.wald().pvalue and (loaded.meat == fit.meat).all()
    assert (loaded.transform(np.exp).conf_int() == fit.transform(np.exp).conf_int()).all()
    assert_allclose(fit.compare("CR2", loaded).ratio, 1)
    with pytest.raises(esteq.InputError, match="'predict' needs its call to be made again"):
        loaded.predict()


def test_what_the_user_changes_after_the_fit():
    frame, weights, outcome = pd.DataFrame(DATA), 1.0 + site, y.copy()
    by_formula, by_arrays = esteq.ols("y ~ x", frame, weights=weights), esteq.ols(outcome, X)
    frame["x"], weights[:], outcome[0] = z, 1, 9
    assert again(by_formula).r2 == by_formula.r2
    assert (again(by_arrays).se == by_arrays.se).all()
    with pytest.raises(esteq.InputError, match="changed since the fit"):
        again(by_arrays).with_cov("HC3")


def test_a_closure_pickles_to_another_process():
    outcome, design = y.copy(), X.copy()
    fit = esteq.fit(lambda beta: design * (outcome - design @ beta)[:, None], init=np.zeros(2))
    size = len(pickle.dumps(fit))
    assert fit.influence.size and len(pickle.dumps(fit)) <= size + 200
    assert len(pickle.dumps(fit[1])) < 1500
    code = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).with_cov('HC3').se)"
    shown = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(fit), capture_output=True, check=True
    )
    assert_allclose([float(se) for se in shown.stdout.split()], sm.OLS(y, X).fit().HC3_se, rtol=1e-7)


def test_code_from_another_python_is_refused(monkeypatch):
    stored = pickle.dumps(fit := esteq.fit(lambda y, mean: y - mean, y, init=0))
    monkeypatch.setattr("esteq.results.bytecode._THIS_PYTHON", "cpython 3.99")
    loaded = pickle.loads(stored)
    assert loaded.se == fit.se
    with pytest.raises(esteq.InputError, match=r"bytecode by cpython 3\.\d+, which cpython 3.99 cannot run"):
        loaded.with_cov("HC1")


def test_a_later_format_is_refused(monkeypatch):
    monkeypatch.setattr("esteq.results.frozen.FORMAT", 0)
    with pytest.raises(esteq.InputError, match="later version"):
        pickle.loads(STORED)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_frame_edited_in_place_is_stored_as_it_was_read(kind):
    frame = kind({name: values.copy() for name, values in DATA.items()})
    fits = [esteq.ols("y ~ x", frame, cluster="site"), esteq.ols("y ~ x", data=frame, cluster=frame["site"])]
    for name in ("site", "y"):
        if kind is dict:
            frame[name][:8] = 0
        else:
            frame.loc[:8, name] = 0
    for fit in fits:
        assert_allclose(again(fit).with_cov("CR2").se, fit.with_cov("CR2").se)


def test_another_psi_with_the_same_root_is_refused():
    scale = 1
    fit = esteq.fit(lambda y, mean: scale * (y - mean), y, init=0)
    scale = 3
    with pytest.raises(esteq.InputError, match="changed since the fit"):
        _ = again(fit).scores


def test_threads_may_revive_one_fit_together():
    fit, together = esteq.ols(y, X), threading.Barrier(2, timeout=10)

    def errors(loaded):
        together.wait()
        return loaded.with_cov("HC3").se

    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            assert_allclose(list(pool.map(errors, [again(fit)] * 2)), [fit.with_cov("HC3").se] * 2)


def test_the_frames_in_a_models_data_open():
    """Version 0.1 pickled each of them as this call."""
    stored = pickle.dumps(esteq.ols("y ~ x", DATA).data[1], protocol=0)
    stored = stored.replace(b"esteq.data.arrays\n", b"esteq.inputs.arrays\n")
    assert b"esteq.inputs.arrays" in stored
    assert_allclose(np.asarray(pickle.loads(stored)), X)


def test_a_fit_without_parameters_revives():
    fit = esteq.cox("Surv(y, event) ~ 1", DATA | {"event": site > 0})
    assert again(fit).loglik == fit.loglik
