"""Terms and patterns, folded displays, and tables that need no editing."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import esteq

rng = np.random.default_rng(0)
n = 600
D = pd.DataFrame({name: rng.normal(size=n) for name in ("a", "b", "z", "v")})
D = D.assign(t=np.arange(n) % 5 - 2, g=np.arange(n) // 20, y=D.a + rng.normal(size=n), d=D.z + D.v + D.b)
D["sick"] = 1 * (D.y + rng.normal(size=n) > 0)
STUDY = "y ~ C(t, contr.treatment(-1)) + a * b + C(g)"
LEVELS = [f"C(t, contr.treatment(-1))[T.{t}]" for t in (-2, 0, 1, 2)]


@pytest.fixture(scope="module")
def study():
    return esteq.ols(STUDY, D, cluster="g")


def rows_of(table):
    return [list(row) for row in table.sheet.rows]


@pytest.mark.parametrize(
    "key", ["t", "C(t)", "C(t,contr.treatment(-1))", "C(t, contr.treatment(-1))[*", re.compile(r"^C\(t,")]
)
def test_a_term_or_pattern_selects(study, key):
    assert study[key].names == tuple(LEVELS)
    assert study.wald(key if isinstance(key, str) else list(study[key].names)).df == 4
    assert [row[0] for row in rows_of(esteq.table(study, keep=key))[:8:2]] == LEVELS


def test_a_product_is_no_pattern(study):
    assert study["b:a"].names == study["*:b"].names == ("a:b",)
    assert study.wald("a*b").statistic == study.wald(lambda t: t["a"] * t["b"]).statistic
    for key in "a*b", "q*", re.compile("q"):
        with pytest.raises(esteq.InputError, match="Unknown parameter"):
            study[key]


def test_a_long_display_folds_its_dummies(study):
    shown = str(study)
    assert "C(g) (29 parameters)" in shown and "C(g)[T.7]" not in shown and LEVELS[0] in shown
    assert "C(g)[T.7]" in str(study.summary()) and "C(g)[T.7]" in str(study["g"])
    assert "C(g)[T.7]" in str(esteq.ols("y ~ C(g)", D))


def test_an_event_study(study):
    ax = Figure().subplots()
    study.plot("t", ax=ax, label="Pooled")
    esteq.ols(STUDY, D[:400]).plot("t", ax=ax, label="Early")
    first, _, second = ax.lines
    assert_allclose(first.get_xydata(), np.column_stack([[-2, 0, 1, 2], study[LEVELS].params]))
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 1], study[LEVELS].conf_int())
    assert (second.get_xdata() > first.get_xdata()).all()


def test_ratios_with_intervals_and_stars():
    theirs = smf.logit("sick ~ a + b", D).fit(cov_type="HC0", disp=0)
    fit = esteq.glm("sick ~ a + b", D, family="binomial")
    table = esteq.table(
        fit, exp=True, stars=True, decimals=2, drop="Intercept", level=0.9, statistics="loglik"
    )
    (a, b), limits = np.exp(theirs.params[1:]), np.exp(theirs.conf_int(0.1)).to_numpy()
    assert theirs.pvalues["a"] < 0.001 and theirs.pvalues["b"] > 0.05
    assert rows_of(table)[:6] == [
        ["a", f"{a:.2f}***"],
        ["", "[{:.2f}, {:.2f}]".format(*limits[1])],
        ["b", f"{b:.2f}"],
        ["", "[{:.2f}, {:.2f}]".format(*limits[2])],
        ["Observations", "600"],
        ["Log-likelihood", f"{theirs.llf:.1f}"],
    ]
    assert "90% intervals in brackets. * p < 0.05, ** p < 0.01" in " ".join(table.sheet.notes)


def test_statistics_appear_where_they_apply_and_survive_a_pickle(monkeypatch):
    X, Z = D[["d", "a"]], D[["z", "v", "a"]]
    fits = [
        esteq.ols("y ~ d + a", D, cluster=["g", "t"]),
        esteq.iv("y ~ a + [d ~ z + v]", D),
        esteq.gmm(esteq.equations.iv, D.y, X, Z, init=[0, 0], names=["d", "a"]),
    ]
    table = esteq.table(fits, statistics=["r2"], rows={"Sample": ["All", 1, "All"]})
    below = {heading: cells for heading, *cells in rows_of(table)[table.sheet.rule :]}
    first, j = smf.ols("d ~ z + v + a", D).fit(cov_type="HC0").f_test("z = v = 0"), fits[2].j_test()
    assert below["Clusters"] == ["30 × 5", "", ""] and below["Sample"] == ["All", "1", "All"]
    assert below["R²"][0] == f"{smf.ols('y ~ d + a', D).fit().rsquared:.3f}"
    assert below["First-stage F"] == ["", f"{first.fvalue:.1f}", ""]
    assert below["Hansen's J (p)"][2] == f"{j.statistic:.2f} ({j.pvalue:.4f})"
    loaded = pickle.loads(pickle.dumps(fits))
    for name in "ols", "iv", "gmm":
        monkeypatch.delattr(esteq, name)
    assert str(esteq.table(loaded, statistics=["r2"], rows={"Sample": ["All", 1, "All"]})) == str(table)


@pytest.mark.parametrize("show", [None, "se", "ci", "p", "statistic", ("se", "p", "ci"), ()])
@pytest.mark.parametrize("options", [{}, {"exp": True, "stars": (0.1, 0.05)}, {"decimals": 0}])
def test_every_format_keeps_text_as_text(study, show, options):
    text = "<b>&_%#"
    table = esteq.table(
        {text: study, "Part": study["a"]}, keep=["a", "Intercept"], labels={"a": text}, title=text, notes=text,
        rows={text: [text, text]}, show=show, **options,
    )  # fmt: skip
    assert table.to_text().count(text) == 7
    assert table.to_html().count("&lt;b&gt;&amp;_%#") == table.to_markdown().count(r"&lt;b&gt;&amp;\_%#") == 7
    assert table.to_latex().count(r"\textless{}b\textgreater{}\&\_\%\#") == 7


def test_latex_lines_up_the_decimal_points():
    paper = esteq.Estimate.from_cov({"a": 12.0, "b": 0.01}, np.diag([1.0, 0.01]))
    latex = esteq.table(paper, stars=True).to_latex()
    assert "$12.00{}^{***}$" in latex and r"$(0$\rlap{$.100)$}\hphantom{$.00{}^{***}$}" in latex


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"drop": "C(h)"}, r"Unknown parameter 'C\(h\)'"),
        ({"drop": "*"}, "no parameter"),
        ({"show": "t"}, "statistic"),
        ({"stars": [5]}, "levels such as"),
        ({"statistics": "j"}, "None of these"),
        ({"statistics": "rsq"}, "r2"),
        ({"rows": {"Controls": ["Yes", "No"]}}, "each of the 1 columns"),
        ({"decimals": -1}, "decimals"),
    ],
)
def test_bad_options(study, options, words):
    with pytest.raises(esteq.InputError, match=words):
        esteq.table(study, **options)
