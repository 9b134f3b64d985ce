"""What the first release stored or computed, as `store.py` recorded it, holds today."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from catalogue import cases
from hard_cases import CASES
from numpy.testing import assert_allclose, assert_array_equal
from released.store import hard, site

import esteq

HERE = Path(__file__).parent
FITS = pickle.loads((HERE / "format-1-fits.pickle").read_bytes())
FUNCTIONS = {
    (python, name): answers
    for python in ("3.11", "3.12")
    for name, answers in pickle.loads((HERE / f"format-1-python-{python}.pickle").read_bytes()).items()
}
NUMBERS = json.loads((HERE / "numbers-0.1.0.json").read_text())
CATALOGUE = cases(400, p=3)

# The bread of these is a secant, whose span is a matter of method and not of rounding.
JUMPING = ("jumping psi", "quantile", "psi of quantile")
SECANT = 0.25


def opened(answers):
    stored, params, se, pvalues, _, _ = answers
    fit = pickle.loads(stored)
    assert_array_equal(fit.params, params)
    assert_allclose([fit.se, fit.pvalues], [se, pvalues], 1e-12)
    return fit


def revives(name, answers):
    fit = opened(answers)
    _, params, se, _, _, clustered = answers
    other = fit.with_cov("CR0", cluster=site if fit.nobs > 4 else [0, 1, 2, 3])
    assert_array_equal(other.params, params)
    assert_allclose(other.se, clustered, SECANT if name in JUMPING else 1e-6)
    assert fit.scores.shape == (fit.nobs, len(params))
    for same in fit, pickle.loads(pickle.dumps(fit)):
        assert_allclose(same.se, se, 1e-9)


@pytest.mark.parametrize("name", FITS)
def test_a_stored_fit_revives_with_its_own_numbers(name):
    revives(name, FITS[name])


@pytest.mark.parametrize(("python", "name"), FUNCTIONS)
def test_a_stored_function_runs_or_names_the_other_python(python, name):
    answers = FUNCTIONS[python, name]
    try:
        revives(name, answers)  # code that only does arithmetic is the same in 3.11 and 3.12
    except esteq.InputError as error:
        assert python != "{}.{}".format(*sys.version_info)
        assert "stored as bytecode by another version of Python" in str(error)


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue(name):
    fit, (params, se) = CATALOGUE[name].fit(), np.array(NUMBERS[f"catalogue: {name}"])
    assert (abs(fit.params - params) <= 1e-5 * se + 1e-9 * abs(params)).all()
    assert_allclose(fit.se, se, 1e-5)


@pytest.mark.parametrize("case", [c for c in CASES if f"hard: {c.name}" in NUMBERS], ids=lambda c: c.name)
def test_the_hard_cases(case):
    """Both answers are within the case's own tolerance of the truth, so within twice that of each other."""
    fit, (params, se) = hard(case), np.array(NUMBERS[f"hard: {case.name}"])
    slack = case.params_tol * se + 4 * np.spacing(abs(params)) + case.atol
    assert (abs(fit.params - params) <= 2 * slack).all()
    assert (abs(fit.se - se) <= 2 * (case.se_tol * se + case.atol)).all()
