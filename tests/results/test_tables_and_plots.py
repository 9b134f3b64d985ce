"""Tables of several fits, and plots."""

import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import esteq

RNG = np.random.default_rng(0)
NAMES = ["[one]", "<b>a|b</b>", "a_b% & $\\x$"]
X = pd.DataFrame(sm.add_constant(RNG.normal(size=(50, 2))), columns=NAMES)
Y = X @ np.array([1, 2e-9, -1]) + RNG.normal(size=50)


@pytest.fixture(scope="module")
def fit():
    return esteq.ols(Y, X)


@pytest.fixture(scope="module")
def table(fit):
    return esteq.table({"<i>": esteq.ols(Y, X[NAMES[:2]] * [1, 1e12], cov="HC3"), "50%": fit})


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()  # which fails if a name is read as mathematics


def test_html_holds_the_names_as_text_and_the_right_numbers(table):
    rows = [
        [(cell.text or "").strip() for cell in row]
        for row in ElementTree.fromstring(table.to_html()).iter("tr")
    ]
    theirs = sm.OLS(Y, X).fit(cov_type="HC0")
    assert rows[0] == ["", "<i>", "50%"] and [row[0] for row in rows[1:7:2]] == NAMES
    assert rows[5][1:] == ["", f"{theirs.params.iloc[2]:.3f}"] and rows[6][2] == f"({theirs.bse.iloc[2]:.3f})"
    assert rows[7:] == [["Observations", "50", "50"], ["Covariance", "HC3", "HC0"]]


def test_text_markdown_and_latex(table):
    assert all(name in table.to_text() for name in NAMES)
    markdown, latex = table.to_markdown(), table.to_latex()
    assert r"&lt;b&gt;a\|b&lt;/b&gt;" in markdown and r"a\_b% &amp; \$\\x\$" in markdown
    assert {line.replace(r"\|", "").count("|") for line in markdown.splitlines()[:10]} == {4}
    assert (
        r"a\_b\% \& \$\textbackslash{}x\$" in latex and "{[}one{]}" in latex and r"\times 10^{-13}" in latex
    )
    assert [line.replace(r"\&", "").count("&") for line in latex.splitlines() if "&" in line] == [2] * 9


def test_choosing_rows(fit):
    text = esteq.table(fit, fit[1:], keep=NAMES[:0:-1], labels={NAMES[2]: "Slope"}).to_text()
    assert "[one]" not in text and text.index("Slope") < text.index("<b>")
    for options in ({"keep": ["x"]}, {"labels": {"x": "y"}}, {"digits": 0}):
        with pytest.raises(esteq.InputError):
            esteq.table(fit, **options)
    with pytest.raises(esteq.InputError, match="esteq results"):
        esteq.table(sm.OLS(Y, X).fit())


def test_coefficients(fit, ax):
    assert fit.plot(ax=ax, level=0.9) is ax
    for lines, simultaneous in zip(ax.collections, (False, True), strict=True):
        assert_allclose(np.array(lines.get_segments())[:, :, 0], fit.conf_int(0.9, simultaneous))


def test_a_curve_is_drawn_in_order(fit, ax):
    x = pd.Series([2.0, 0, 1], name="dose")
    curve = fit.transform(lambda b: b[0] + b[2] * x.to_numpy())
    assert curve.plot(x, ax=ax).get_xlabel() == "dose"
    assert_allclose(ax.lines[0].get_ydata(), curve.params[[1, 2, 0]])
    with pytest.raises(esteq.InputError, match="2 values"):
        curve.plot([1, 2], ax=ax)


def test_comparison(fit, ax):
    compared = fit.compare()
    assert_allclose(compared.plot(ax).lines[-1].get_xdata(), compared.ratio[:, -1])


def test_residuals(fit, ax):
    assert_allclose(fit.plot_residuals(ax).lines[0].get_ydata(), sm.OLS(Y, X).fit().resid)
    with pytest.raises(esteq.InputError, match="plot_influence"):
        esteq.fit(lambda y, m: y - m, Y, init=0).plot_residuals(ax)


def test_influence(fit, ax):
    theirs = sm.OLS(Y, X).fit().get_influence()
    expected = theirs.dfbeta[:, 2] * (1 - theirs.hat_matrix_diag) / fit.se[2]
    assert_allclose(fit.plot_influence(NAMES[2], ax=ax).lines[0].get_ydata(), expected, atol=1e-8)


def test_a_missing_extra_names_its_command(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        fit.plot()


def test_ratios_are_not_exponentiated_again():
    fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0)
    with pytest.raises(esteq.InputError, match="'ratio' a second time"):
        esteq.table({"log": fit, "ratio": fit.exp()}, exp=True)
