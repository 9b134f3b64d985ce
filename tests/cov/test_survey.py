"""Survey designs beyond the stored cases."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import esteq
from esteq import CovarianceError, InputError
from esteq.cov import Bootstrap, Jackknife, Survey

rng = np.random.default_rng(0)
y, w = rng.normal(size=24), rng.uniform(1, 3, 24)
strata, psu = np.repeat(["north", "south"], 12), np.arange(24) // 3


def mean(y=y, **options):
    return esteq.fit(lambda y, b: y - b, y, init=0, **options)


def test_a_domain_keeps_its_psus():
    inside, design = psu != 2, Survey(strata, psu)
    indicator = esteq.fit(lambda y, d, b: d * (y - b), y, inside, init=0, weights=w, cov=design)
    zeroed = mean(weights=w * inside, cov=design)
    dropped = mean(y[inside], weights=w[inside], cov=design.with_columns({}, np.flatnonzero(inside)))
    for fit in (zeroed, dropped):  # R's degf(subset(design, inside)) counts 7 PSUs in 2 strata
        assert_allclose([fit.se, fit.df], [indicator.se, [5]])
    subset = mean(y[inside], weights=w[inside], cov=Survey(strata[inside], psu[inside]))
    assert abs(subset.se / zeroed.se - 1) > 1e-3


def test_strata_outside_the_domain_give_no_degrees_of_freedom():
    assert mean(weights=strata == "north", cov=Survey(strata, psu)).df == 3


def test_psu_labels_may_repeat_between_strata():
    assert_allclose(mean(cov=Survey(strata, psu % 4)).se, mean(cov=Survey(strata, psu)).se)


def test_fpc_as_a_count_or_a_fraction():
    for fpc in (10, 0.4, np.full(24, 10), np.full(24, 0.4)):
        assert_allclose(
            mean(cov=Survey(strata, psu, fpc)).se, np.sqrt(0.6) * mean(cov=Survey(strata, psu)).se
        )


def test_a_census_has_no_error():
    assert mean(cov=Survey(fpc=24)).se == 0


def test_a_stratum_with_one_psu():
    lonely = np.minimum(psu, 4)
    with pytest.raises(CovarianceError, match="only one PSU in stratum 'south'"):
        mean(cov=Survey(strata, lonely))
    certain = mean(cov=Survey(strata, lonely, fpc=np.repeat([1e12, 1], 12)))
    assert_allclose(certain.se, np.sqrt(4 * y[:12].reshape(4, 3).sum(axis=1).var(ddof=1)) / 24)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fpc": 3}, "fpc is 3 in stratum 'north', from which 4 units"),
        ({"fpc": 20 + psu}, "constant in stratum 'north'"),
        ({"fpc": [psu, psu]}, "psu needs as many"),
        ({"fpc": np.where(psu, 9, np.nan)}, "fpc has a missing value in row 0"),
        ({"fpc": -1}, "above zero"),
    ],
)
def test_bad_designs(options, words):
    with pytest.raises(InputError, match=words):
        mean(cov=Survey(strata, psu, **options))


def test_the_average_for_lonely_psus_is_over_the_strata_of_the_domain():
    """With survey.lonely.psu = "average": svymean(~y, subset(svydesign(~psu, strata = ~s, weights = ~w,
    nest = TRUE), i >= 12 & i < 47))."""
    i = np.arange(60)
    design = Survey(np.where(i < 40, i // 10, i // 5), np.where(i < 40, i // 3, 99), lonely="average")
    weights = (1 + i % 3) * ((i >= 12) & (i < 47))
    fit = esteq.fit(lambda y, mean: y - mean, np.sin(i), init=0, weights=weights, cov=design)
    assert_allclose(fit.se, 0.12699090807)


def test_several_columns_of_strata_are_crossed():
    import pickle

    frame = {"y": y, "w": w, "a": np.arange(24) % 2, "b": np.arange(24) // 12, "psu": np.arange(24) // 4}
    frame["both"] = 2 * frame["a"] + frame["b"]
    crossed, one = (
        esteq.ols("y ~ 1", frame, weights="w", cov=Survey(s, "psu")) for s in (["a", "b"], "both")
    )
    assert_allclose([*crossed.se, *crossed.df], [*one.se, *one.df])
    resampling = esteq.cov.Bootstrap(20, seed=1)
    assert_allclose(pickle.loads(pickle.dumps(crossed)).with_cov(resampling).se, one.with_cov(resampling).se)


def test_a_total_is_in_the_units_of_its_own_weights():
    jackknife = esteq.cov.Replicates(w[:, None] * (1 - np.eye(24)) * 24 / 23, scale=23 / 24)
    expected = np.sqrt(24) * np.std(w * y, ddof=1)
    assert_allclose([esteq.total(y, weights=w / by, cov=jackknife).se[0] * by for by in (1, 2)], expected)


i = np.arange(48)
SAMPLE = pd.DataFrame({"y": 3 * np.sin(i) + i // 4 % 3, "h": i // 16, "psu": i // 4, "w": 1 + i % 5, "i": i})


def test_resamples_keep_the_strata_and_the_psus_outside_a_domain():
    """The answers are R's, from as.svrepdesign(type = "JKn") and from svydesign."""
    whole = esteq.ols("y ~ 1", SAMPLE, weights="w", cov=Survey("h", "psu")).with_cov(Jackknife())
    assert_allclose([whole.se[0], whole.df[0]], [0.427114350873, 9])
    domain = esteq.ols(
        "y ~ 1", SAMPLE, weights="w", cov=Survey("h", "psu"), subset=~SAMPLE.psu.isin([0, 1, 2, 5])
    )
    assert_allclose(domain.with_cov(Jackknife()).se, 0.5263639696)
    assert_allclose(domain.with_cov(Bootstrap(2000, seed=1)).se, 0.527715990778, rtol=0.1)


def test_a_stratified_bootstrap_lets_the_size_of_a_domain_vary():
    frame = SAMPLE.assign(y=SAMPLE.y + 20 * SAMPLE.h, w=(i % 3 == 0) * 1.0)
    fit = esteq.ols("y ~ 1", frame, weights="w", cov=Bootstrap(2000, strata="h", seed=1))
    assert_allclose(fit.se, fit.with_cov(Survey("h")).se, rtol=0.1)


def test_a_certainty_psu_has_the_error_of_its_second_stage():
    """The answers are those of R's svyby."""
    frame = SAMPLE.assign(h=SAMPLE.psu > 0, N=np.where(SAMPLE.psu > 0, 40, 1), M=10)
    design = Survey("h", ["psu", "i"], ["N", "M"])
    assert_allclose(
        esteq.ols("y ~ 0 + C(h)", frame, weights="w", cov=design).se, [0.555065959862, 0.419850028335]
    )
    assert_allclose(esteq.ols("y ~ 1", frame, weights="w", cov=design, subset="psu == 0").se, 0.555065959862)


def test_incomplete_rows_stay_in_a_design_without_columns():
    frame = pd.DataFrame({"y": np.where(psu < 3, np.nan, y), "w": 30 / 24})
    seen = frame["y"].notna().to_numpy()
    influence = seen * (y - y[seen].mean()) / seen.sum()
    expected = np.sqrt((1 - 24 / 30) * 24 * influence.var(ddof=1))
    assert_allclose(esteq.ols("y ~ 1", frame, weights="w", cov=Survey(fpc=30)).se, expected)
    theirs = smf.ols("y ~ 1", frame).fit()
    assert_allclose(esteq.sandwich(theirs, cov=Survey(fpc=30)).se, expected)


def test_each_domain_averages_over_its_own_strata_when_they_are_estimated_together():
    import pickle

    i = np.arange(60)
    data = {"y": np.sin(i), "z": np.cos(i), "w": 1 + i % 3, "late": i >= 30}
    design = Survey(np.where(i < 40, i // 10, i // 5), np.where(i < 40, i // 3, 99), lonely="average")
    domains = [{"weights": "w", "subset": subset, "cov": design} for subset in ("not late", "late")]
    apart = np.transpose([esteq.total(["y", "z"], data, **domain).se for domain in domains]).ravel()
    together = esteq.total(["y", "z"], data, weights="w", by="late", cov=design)
    assert_allclose(together.se, apart)
    assert_allclose(pickle.loads(pickle.dumps(together)).with_cov(design).se, apart)
    means = {domain["subset"]: esteq.ols("y ~ 1", data, **domain) for domain in domains}
    assert_allclose(esteq.stack(means).se, [mean.se[0] for mean in means.values()])
