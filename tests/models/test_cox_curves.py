import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from survival_data import TIMES, R, assert_same, lung

import esteq
from esteq.cov import Bootstrap, Jackknife

LATE, SIMPLE = "Surv(entry, time, died) ~ age + karno", "Surv(time, died) ~ age + karno"
NEW = pd.DataFrame({"age": [50, 70], "karno": [90, 70], "sex": [1, 2]})
both_rules = pytest.mark.parametrize("ties", ["efron", "breslow"])


def everything(fit):
    standardised = [fit.survival(TIMES, at, over=True) for at in ({"karno": [60, 90]}, {"sex": [1, 2]})]
    return [fit.baseline_hazard(TIMES), fit.predict(NEW, times=TIMES), *standardised]


@both_rules
def test_hazards_and_curves_match_r_and_its_derivatives_in_the_weights(ties):
    fit = esteq.cox(LATE, lung(), strata="sex", ties=ties, weights="w", cluster="site", cov="CR0")
    found, theirs = everything(fit), R["cox"][ties]
    assert_allclose(np.concatenate([part.params for part in found]), theirs["value"], rtol=1e-7)
    assert_allclose(np.concatenate([part.se for part in found]), theirs["se"], rtol=1e-5)
    steps = fit.baseline_hazard().query("time <= 365").groupby("stratum").cumulative_hazard.last()
    assert_allclose(steps, theirs["value"][1:4:2], rtol=1e-7)
    assert found[0].names[0] == "sex = 1, time = 180"
    assert found[2].names[1] == "karno = 60, time = 365"


@both_rules
def test_predictions_match_r(ties):
    fit, theirs = esteq.cox(LATE, lung(), strata="sex", ties=ties), R["cox"][ties]
    assert_allclose(fit.predict(NEW).params, theirs["risk"], rtol=1e-7)
    assert_allclose(np.exp(fit.predict(NEW, linear=True).conf_int()), fit.predict(NEW).conf_int())
    # R's errors assume the model, and ours do not.
    assert_allclose(fit.predict(NEW, times=TIMES).se, theirs["model_se"], rtol=0.2)
    assert_allclose(fit.predict(times=365).params.mean(), fit.survival(365, over=True).params)


@both_rules
def test_proportional_hazards_match_cox_zph(ties):
    formula = "Surv(time, died) ~ age + C(sex) + C(np.minimum(ecog, 2))"
    fit = esteq.cox(formula, lung(), ties=ties, cov="model")
    for transform, theirs in R["cox"][ties]["zph"].items():
        tests = [fit.ph_test(names, transform=transform) for names in ("age", "C(sex)", [2, 3], None)]
        assert_allclose([test.statistic for test in tests], theirs, rtol=1e-6)
        assert [test.df for test in tests] == [1, 1, 2, 4]
    late = esteq.cox(LATE, lung(), strata="sex", ties=ties, cov="model")
    assert_allclose(
        [late.ph_test(name).statistic for name in (0, 1, None)], R["cox"][ties]["zph_late"], rtol=1e-6
    )


@both_rules
def test_the_robust_test_is_the_score_test_of_a_product_with_time(ties):
    frame = lung().dropna(subset="karno").assign(time=lambda d: np.ceil(d.time / 100))
    pieces = frame.loc[frame.index.repeat(frame.time.astype(int))]
    stop = pieces.groupby(level=0).cumcount() + 1
    pieces = pieces.assign(stop=stop, died=pieces.died * (stop == pieces.time))
    options = {"ties": ties, "weights": "w", "cluster": "site", "strata": "sex"}
    wider = esteq.cox("Surv(stop - 1, stop, died) ~ age + karno + karno:stop", pieces, **options)
    ours = esteq.cox(SIMPLE, frame, **options).ph_test("karno", transform="identity")
    assert_allclose(ours.statistic, wider.score_test("karno:stop").statistic, rtol=1e-6)


@both_rules
def test_freq_is_repeated_rows(ties):
    frame = lung()
    expanded = frame.loc[frame.index.repeat(frame.k)].sample(frac=1, random_state=0)
    fits = [esteq.cox(LATE, d, strata="sex", ties=ties, freq=k) for d, k in ((frame, "k"), (expanded, None))]
    for first, second in zip(*map(everything, fits), strict=True):
        assert_same(first, second, 1e-7)
    for transform in "km", "rank":
        assert_allclose(*(fit.ph_test(transform=transform).statistic for fit in fits))


def test_split_follow_up_needs_one_row_of_each_subject():
    frame = lung().assign(id=np.arange(228), entry=0)
    long = frame[frame.time > 100]
    first = frame.assign(time=frame.time.clip(upper=100), died=frame.died * (frame.time <= 100))
    split = pd.concat([first, long.assign(entry=100)], ignore_index=True)
    fit, whole = esteq.cox(LATE, split, cluster="id", cov="CR0"), esteq.cox(SIMPLE, frame)
    assert_same(fit.survival(TIMES, {"age": 60}, over=split.entry == 0), whole.survival(TIMES, {"age": 60}))
    late = split.assign(entry=np.maximum(split.entry, split.id / 100))
    gaps = split.assign(entry=split.entry * 1.005, ward=split.id % 20)
    for rows, cluster in (split, None), (late, "id"), (late, None), (gaps, None), (gaps, "ward"):
        with pytest.raises(esteq.InputError, match="several rows"):
            esteq.cox(LATE, rows, cluster=cluster).survival(365)


def test_late_entrants_are_averaged_once_they_are_known_to_be_subjects():
    frame = lung().assign(id=np.arange(228), entry=lambda d: d.time / 2)
    said = esteq.cox(LATE, frame).survival(365, over=True)
    assert_same(esteq.cox(LATE, frame, cluster="id", cov="CR0").survival(365), said)


def test_over_takes_an_expression_and_leaves_out_missing_flags():
    frame = lung().convert_dtypes()
    frame["score"] = frame.age.mask(frame.index % 7 == 0)
    fit = esteq.cox(SIMPLE, frame)
    expected = fit.survival(365, over=(frame.score > 65).fillna(False).to_numpy(bool))
    for over in "score > 65", frame.score > 65:
        assert_same(fit.survival(365, over=over), expected)


@pytest.mark.parametrize("strata", [None, "sex", "block"])
@pytest.mark.parametrize("reference", [False, True])
def test_a_category_of_one_is_withheld_whatever_the_strata(strata, reference):
    frame = lung().assign(block=np.arange(228) % 12)
    alone = frame.index == frame.index[(frame.died == 1) & (frame.time == 118)][0]
    frame["level"] = np.where(alone, "a" if reference else "z", np.where(frame.age > 60, "m", "n"))
    fit = esteq.cox("Surv(time, died) ~ level + age", frame, strata=strata)
    assert np.isnan(fit.se).tolist() == [reference, True, False]


def test_offsets_arrays_and_a_far_origin():
    frame = lung().dropna(subset="karno")
    fit = esteq.cox(SIMPLE, frame, strata="sex")
    shifted = esteq.cox("Surv(time, died) ~ I(age + 1e6) + karno + offset(karno / 50)", frame, strata="sex")
    for first, second in zip(everything(fit)[1:], everything(shifted)[1:], strict=True):
        assert_same(first, second, 1e-6)
    arrays = esteq.cox(frame.time, frame[["age", "karno"]], event=frame.died, strata=frame.sex)
    assert_same(
        arrays.predict(NEW[["age", "karno"]], times=TIMES, strata=[1, 2]), fit.predict(NEW, times=TIMES)
    )
    assert_same(arrays.survival(TIMES, {"age": 60}), fit.survival(TIMES, {"age": 60}))


def test_before_the_first_event():
    fit = esteq.cox(SIMPLE, lung())
    for found, start in (
        (fit.survival([1, 365]), 1),
        (fit.predict(NEW[:1], times=[1, 365]), 1),
        (fit.baseline_hazard([1, 365]), 0),
    ):
        assert (found.params[0], found.se[0], *found.conf_int()[0]) == (start, 0, start, start)
        assert found.se[1] > 0
    assert fit.survival(1).params == fit.predict(NEW[:1], times=1).params == 1


def test_resampling_refits_the_model():
    fit = esteq.cox(SIMPLE, lung(), strata="sex", cluster="site")
    others = [esteq.cox(SIMPLE, lung(), strata="sex", subset=f"site != {site}") for site in range(23)]
    # Predictions are resampled as log cumulative hazards, and means as they are.
    for f, link in (
        (lambda m: m.survival(TIMES, {"age": 60}), np.positive),
        (lambda m: m.baseline_hazard(TIMES), np.log),
    ):
        found = f(fit).with_cov(Jackknife()).transform(link, scale="identity")
        replicates = [link(f(other).params) for other in others]
        assert_allclose(found.se**2, 22 * np.var(replicates, axis=0), rtol=1e-5)
    found = fit.with_cov(Bootstrap(30, seed=1)).survival(365)
    assert_same(found, fit.survival(365).with_cov(Bootstrap(30, seed=1)))


def test_what_is_undetermined_stays_so():
    frame = lung().assign(
        group=lambda d: np.where((d.died == 0) & (d.site < 4), "none", np.where(d.age > 62, "old", "a"))
    )
    fit = esteq.cox("Surv(time, died) ~ karno + group + C(sex)", frame, strata="sex")
    rest = esteq.cox("Surv(time, died) ~ karno + group", frame[frame.group != "none"], strata="sex")
    new = NEW.assign(group=["old", "none"])
    assert_same(fit.predict(new, times=365)[0], rest.predict(new[:1], times=365), 1e-5)
    assert np.isnan(fit.predict(new, times=365).params[1])
    found = fit.survival(365, {"group": "old"}, over=frame.group != "none")
    assert_same(found, rest.survival(365, {"group": "old"}), 1e-5)
    assert np.isnan(fit.baseline_hazard(365).params).tolist() == [False, True]
    assert fit.baseline_hazard().groupby("stratum").cumulative_hazard.last().isna().tolist() == [False, True]
    assert_allclose(
        fit.ph_test(transform="log").statistic, rest.ph_test(transform="log").statistic, rtol=1e-5
    )


def test_what_one_cluster_determines_is_withheld():
    frame = lung().assign(site=lambda d: d.site % 8)
    dummies, strata = esteq.cox(f"{SIMPLE} + C(site)", frame), esteq.cox(SIMPLE, frame, strata="site")
    for fit in dummies, strata:
        one = fit.survival(365, {"site": 3})
        assert np.isfinite(one.se).all()
        assert np.isnan(one.with_cov(cluster="site").se).all()
        clustered = fit.with_cov(cluster="site")
        assert np.isnan(clustered.predict(NEW.assign(site=3), times=365).se).all()
        assert np.isfinite(clustered.survival(365, {"karno": [60, 90]}).se).all()


def test_curves_join_a_stack():
    frame = lung()
    fit = esteq.cox(f"{SIMPLE} + sex", frame, cluster="site")
    crude, adjusted = (
        esteq.survival("Surv(time, died) ~ sex", frame, cluster="site").at(365),
        fit.survival(365, {"sex": [1, 2]}),
    )
    both = esteq.stack({"crude": crude, "adjusted": adjusted, "fit": fit})
    assert_allclose(both.conf_int()[:4], np.vstack([crude.conf_int(), adjusted.conf_int()]))
    gap = both.transform(lambda t: t["crude"] - t["adjusted"])
    assert (gap.se < 0.6 * crude.se).all()  # as only the pairing of their rows can make it
    assert_allclose(gap.with_cov(Jackknife()).se, gap.se, rtol=0.15)
    assert_same(pickle.loads(pickle.dumps(both)), both)


def test_pickles():
    fit = esteq.cox(LATE, lung(), strata="sex", cluster="site")
    for found, again in zip(everything(fit), everything(pickle.loads(pickle.dumps(fit))), strict=True):
        assert_same(found, again, 1e-6)
        assert repr(pickle.loads(pickle.dumps(found))) == repr(found)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.survival(1000), "1000 is past the last follow-up of sex = 2, at 965"),
        (lambda fit: fit.predict(NEW[:1], times=1030), "1030 is past the last follow-up of sex = 1"),
        (lambda fit: fit.predict(NEW.assign(sex=3), times=10), "Unknown stratum 3"),
        (lambda fit: fit.survival(10, {"agee": 1}), "Did you mean 'age'"),
        (lambda fit: fit.survival(10, over=lung().age > 200), "empty"),
        (lambda fit: fit.survival(10, over="age"), "true or false"),
        (lambda fit: fit.predict(times=10, linear=True), "same at all times"),
        (lambda fit: fit.ph_test(transform="sqrt"), "transform"),
        (lambda fit: fit.with_cov(Bootstrap(9)).ph_test(), "not resampling"),
        (lambda fit: esteq.cox("Surv(1 + 0 * time, died) ~ age", lung()).ph_test(), "one time only"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(esteq.EsteqError, match=message):
        call(esteq.cox(SIMPLE, lung(), strata="sex"))


def test_strata_of_several_columns_are_their_combinations():
    frame = lung().assign(old=lambda d: np.where(d.age > 62, "yes", "no"))
    frame["both"] = frame.sex.astype(str) + frame.old
    crossed, joined = (esteq.cox("Surv(time, died) ~ age", frame, strata=s) for s in (["sex", "old"], "both"))
    assert_same(crossed, joined)
    assert "sex = 1, old = yes, time = 100" in crossed.baseline_hazard(100).names
    assert_same(crossed.predict(frame[:9], times=300), joined.predict(frame[:9], times=300))
    assert_same(
        crossed.survival(300, {"sex": 2}, over="old == 'yes'"),
        joined.survival(300, {"both": "2yes"}, over="old == 'yes'"),
    )
    with pytest.raises(esteq.InputError, match=r"Unknown stratum \(3, "):
        crossed.survival(300, {"sex": 3})
    frame["arm"] = np.arange(228) % 2
    assert_same(
        *(esteq.ate("died ~ age", frame, treatment="arm", strata=s)[0] for s in (["sex", "old"], "both"))
    )
