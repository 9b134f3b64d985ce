"""Two-step estimation, and minimum distance."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq import Estimate, InputError
from esteq.cov import Bootstrap, Jackknife

N = 300
rng = np.random.default_rng(0)
df = pd.DataFrame(rng.normal(size=(N, 3)), columns=["x", "z", "e"])
df["a"], df["g"] = 1.0 * (rng.random(N) < expit(df.x)), np.arange(N) % 20
df["y"] = 1 + df.x + df.a + df.e
model = esteq.glm("a ~ x", df, family="binomial")


def chance(d, t):
    return expit(t["p"]["Intercept"] + t["p"]["x"] * d["x"])


def hajek(d, t):
    return d["a"] / chance(d, t) * (d["y"] - t["mean"])


def by_hand(psi, init, **options):
    def both(d, t):
        residual = d["a"] - chance(d, t)
        return residual, residual * d["x"], psi(d, t)

    return esteq.fit(both, df, init={"p": pd.Series(model.params, model.names), **init}, **options)[2:]


def test_every_entry_point():
    expected, options = by_hand(hajek, {"mean": 0}), {"init": {"mean": 0}, "given": {"p": model}}

    def loss(d, t):
        return d["a"] / chance(d, t) * (d["y"] - t["mean"]) ** 2

    def with_sum(d, t):
        w = d["a"] / chance(d, t)
        return w / w.mean() * d["y"] - t["mean"]

    fits = [
        esteq.fit(hajek, df, **options),
        esteq.minimize(loss, df, **options),
        esteq.mle(lambda d, t: -loss(d, t), df, **options),
        esteq.gmm(hajek, df, **options),
        esteq.fit(with_sum, df, **options),
        esteq.fit(lambda d, t: hajek(d, t | {"mean": float(t["mean"])}), df, **options),
        esteq.fit(
            hajek, df, init={"mean": 0}, given={"p": esteq.sandwich(smf.logit("a ~ x", df).fit(disp=0))}
        ),
    ]
    jackknife = expected.with_cov(Jackknife(df.g)).se
    for fit in fits:
        assert isinstance(fit, esteq.Fit) and fit.names == ("mean",) and fit.nobs == N
        assert_allclose([fit.params, fit.se], [expected.params, expected.se], rtol=1e-7)
        loaded = pickle.loads(pickle.dumps(fit))
        assert str(loaded) == str(fit) and "p (300 observations)" in str(fit)
        assert_allclose(loaded.with_cov(Jackknife(df.g, workers=1)).se, jackknife, rtol=1e-6)
    assert fits[0].route == "factored"
    assert_allclose(
        fits[0].compare("HC0", "HC3").ratio[0, 1], expected.with_cov("HC3").se[0] / expected.se[0]
    )


def test_a_published_sensitivity_is_shared_between_two_samples():
    paper = Estimate.from_cov({"se": 0.9, "sp": 0.95}, np.diag([0.02, 0.01]) ** 2)

    def psi(y, t):
        return y - t["prevalence"] * t["test"]["se"] - (1 - t["prevalence"]) * (1 - t["test"]["sp"])

    def formula(t):
        return [(t[key] + t["test"]["sp"] - 1) / (t["test"]["se"] + t["test"]["sp"] - 1) for key in "ab"]

    samples = {"a": df.a[:100], "b": df.a[100:]}
    fits = {
        key: esteq.fit(psi, y, init={"prevalence": 0.5}, given={"test": paper}) for key, y in samples.items()
    }
    raw = {key: esteq.fit(lambda y, m: y - m, y, init=0) for key, y in samples.items()}
    expected = esteq.stack(raw | {"test": paper}, units="independent").transform(
        lambda t: np.array(formula(t))
    )
    assert_allclose(esteq.stack(fits, units="independent").cov, expected.cov)
    with pytest.raises(InputError, match="same data object"):
        esteq.stack(fits)


def test_three_steps_and_the_options_of_the_last():
    second = esteq.fit(hajek, df, init={"mean": 0}, given={"p": model})

    def spread(d, t):
        return {"v": (d["y"] - t["second"]["mean"]) ** 2 - t["v"] * t["c"], "c": t["c"] - 5}

    third = esteq.fit(
        spread, df, init={"v": 1, "c": 2}, given={"second": second}, fixed=-1, bounds=[(0, None), (0, 9)],
        names=["half", "two"], cluster="g", cov="CR3",
    )  # fmt: skip
    expected = by_hand(
        lambda d, t: (hajek(d, t), (d["y"] - t["mean"]) ** 2 - 2 * t["v"]),
        {"mean": 0, "v": 1},
        cluster=df.g,
        cov="CR3",
    )
    assert third.names == ("half", "two")
    assert_allclose(third.se, [expected.se[1], 0])
    assert_allclose(third.with_cov(Jackknife()).se[0], expected.with_cov(Jackknife()).se[1])


def test_a_function_of_a_fit_has_no_refits():
    fit = esteq.fit(
        lambda y, t: y - t["m"] * t["odds"], df.y, init={"m": 0}, given={"odds": model.exp()["x"]}
    )
    expected = by_hand(lambda d, t: d["y"] - t["m"] * np.exp(t["p"]["x"]), {"m": 0})
    assert_allclose(fit.with_cov("HC3").se, expected.with_cov("HC3").se)
    with pytest.raises(esteq.CovarianceError, match="function of earlier parameters"):
        fit.with_cov(Bootstrap(9))


def test_clusters_of_the_first_step_are_kept():
    fit = esteq.fit(hajek, df, init={"mean": 0}, given={"p": model.with_cov(cluster="g")})
    assert_allclose(fit.se, by_hand(hajek, {"mean": 0}, cluster=df.g).se)


def test_undetermined_parameters_matter_only_if_psi_depends_on_them():
    d = df.assign(twice=2 * df.x)
    first = esteq.ols("y ~ x + twice", d, nuisance=["x", "twice"])

    def psi(d, t):
        b = t["b"]
        return d["z"] * (b["x"] + 2 * b["twice"]) - t["fine"], d["z"] * b["x"] - t["lost"]

    fit = esteq.fit(psi, d, init={"fine": 0, "lost": 0}, given={"b": first})
    plain = esteq.fit(
        lambda d, t: d["z"] * t["b"]["x"] - t["m"], d, init={"m": 0}, given={"b": esteq.ols("y ~ x", d)}
    )
    assert_allclose(fit.params, [plain.params[0], np.nan])
    assert_allclose(fit.se, [plain.se[0], np.nan])


def test_psi_may_jump_in_what_it_is_given():
    y = np.random.default_rng(1).normal(size=5000)
    centre = esteq.fit(lambda y, m: y - m, y, init=0)
    share = esteq.fit(
        lambda y, t: (y < t["mean"]) - t["share"], y, init={"share": 0.5}, given={"mean": centre}
    )
    assert_allclose(share.se, np.sqrt((1 / 4 - 1 / (2 * np.pi)) / len(y)), rtol=0.05)
    with pytest.raises(esteq.CovarianceError, match="jumps"):
        share.with_cov("HC3")


def test_the_j_test_allows_for_the_first_step():
    def moments(d, t):
        return hajek(d, t), d["a"] / chance(d, t) - 1

    fit = esteq.gmm(moments, df, init={"mean": 0}, given={"p": model})
    excess = by_hand(lambda d, t: d["a"] / chance(d, t) - 1 - t["excess"], {"excess": 0})
    values = excess._origin.influence[:, 2] + excess.params  # the moments are not centred
    assert_allclose(fit.j_test().statistic, (N * excess.params[0]) ** 2 / (values @ values), rtol=1e-6)
    assert "Hansen's J" in str(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": [0]}, "init must be a dict"),
        ({"init": {"p": 0}}, "both init and given"),
        ({"given": model}, "takes a dict"),
        ({"given": {"p": model.params}}, "from_cov"),
        ({"given": None, "units": "rows"}, "there are none"),
        ({"given": {"p": esteq.glm("a ~ x", df.copy(), family="binomial")}}, "same data object"),
        ({"units": {"p": df.index}}, "no labels for 'psi'"),
        ({"init": {"mean": 0, "other": 0}}, "init has 2 parameters"),
        ({"cov": "information"}, "describes one fit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(esteq.EsteqError, match=message):
        esteq.fit(hajek, df, **{"init": {"mean": 0}, "given": {"p": model}, **options})


def test_nothing_leaves_the_first_step_out():
    fit = esteq.fit(hajek, df, init={"mean": 0}, given={"p": model})
    for ask in (
        lambda: fit.score_test("mean"),
        lambda: fit.confidence_set("mean"),
        lambda: fit.wild_test("mean"),
        lambda: fit.lr_test(fit),
        lambda: fit.meat,
        lambda: fit.scores,
    ):
        with pytest.raises(esteq.CovarianceError, match="given earlier estimates"):
            ask()


def test_minimum_distance_is_gmm_on_the_means():
    Y = 1 + rng.normal(size=(N, 3)) @ rng.normal(size=(3, 3)) / 3

    def h(t):
        return np.array([t[0], t[0] ** 2, t[0] * t[1]])

    means = esteq.fit(lambda Y, m: Y - m, Y, init=np.zeros(3))
    ours = means.minimum_distance(h, init=[2, 2])
    theirs = esteq.gmm(lambda Y, t: Y - h(t), Y, init=[2, 2], center=True, windmeijer=False)
    assert_allclose(ours.params, theirs.params, rtol=1e-7)
    assert_allclose(ours.cov, theirs.with_cov("model").cov, rtol=1e-6)
    for result in ours, pickle.loads(pickle.dumps(ours)), ours.with_cov("HC0"):
        assert_allclose(result.j_test().statistic, theirs.j_test().statistic, rtol=1e-6)
    assert ours.with_cov(cluster=df.g).j_test().denominator == 19


def test_minimum_distance_with_other_weights_and_names():
    studies = Estimate.from_cov({"a": 1.0, "b": 3.0}, np.diag([1.0, 4.0]))
    plain = studies.minimum_distance(lambda t: {"b": 2 * t["m"], "a": t["m"]}, {"m": 0}, weight="identity")
    assert_allclose([plain.params[0], plain.se[0] ** 2, plain.j_test().statistic], [7 / 5, 17 / 25, 1 / 8])
    for f, init, message in [
        (lambda t: [t], 0, "each of the 2 estimates"),
        (lambda t: {"a": t, "c": t}, 0, "estimates are 'a' and 'b'"),
        (lambda t: [t[0] + t[1]] * 2, [0, 0], "do not determine"),
        (lambda t: [-np.exp(t)] * 2, 0, "init"),
    ]:
        with pytest.raises(esteq.EsteqError, match=message):
            studies.minimum_distance(f, init)


def test_absorbed_effects_in_the_second_step():
    dummies = np.eye(20)[df.g]

    def absorbed(d, t):
        residual = (d["y"] - t["b"] * d["a"] - t["g"]) / chance(d, t)
        return {"b": d["a"] * residual, "g": residual}

    def explicit(d, D, t):
        own = absorbed(d, t | {"g": D @ t["g"]})
        return own["b"], D * own["g"][:, None]

    ours = esteq.fit(absorbed, df, init={"b": 0, "g": esteq.Effects(df.g)}, given={"p": model})
    theirs = esteq.fit(explicit, df, dummies, init={"b": 0, "g": np.zeros(20)}, given={"p": model})["b"]
    for options in {"cov": "HC0"}, {"cluster": "g"}, {"cov": Bootstrap(5, "bayesian", seed=1)}:
        assert_allclose(ours.with_cov(**options).se, theirs.with_cov(**options).se, rtol=1e-6)
    assert_allclose(ours.se, theirs.with_cov("HC1").se, rtol=0.02)
    assert len(ours.effects["g"]) == 20


def test_a_first_step_with_further_rows_is_paired_with_other_fits():
    some = df.sample(200, random_state=1)
    fit = esteq.fit(hajek, some, init={"mean": 0}, given={"p": model}, units="rows", cluster=df.g)
    expected = esteq.stack({"fit": fit, "ols": esteq.ols("y ~ x", df)})
    fits = {"fit": fit, "ols": esteq.ols("y ~ x", df[::-1])}
    assert_allclose(esteq.stack(fits, units="rows").cov, expected.cov)
    with pytest.raises(InputError, match="do not cover"):
        esteq.stack(fits, units={"fit": some.index, "ols": df.index[::-1]})


@pytest.mark.filterwarnings("error")
def test_a_given_estimate_that_psi_never_reads():
    y = np.array([1.0, 2, 4, 9])
    first = esteq.fit(lambda y, m: y - m, y, init=0)
    with pytest.warns(RuntimeWarning, match=r"does not depend on t\['m'\]"):
        esteq.fit(lambda y, t: (y - first.params[0]) ** 2 - t["v"], y, init={"v": 1}, given={"m": first})
    orthogonal = esteq.fit(lambda y, t: (y - t["m"]) ** 2 - t["v"], y, init={"v": 1}, given={"m": first})
    assert_allclose(orthogonal.se, np.std((y - 4) ** 2) / 2)


def test_a_resample_may_lose_a_level_that_the_second_step_does_not_read():
    rng, level = np.random.default_rng(0), np.minimum(np.arange(60) // 2, 4)
    frame = pd.DataFrame({"level": level, "x": rng.normal(size=60), "y": rng.normal(size=60)})

    def errors(formula):
        first = {"b": esteq.ols(formula, frame)}
        second = esteq.fit(lambda y, t: y - t["b"]["x"] - t["m"], frame.y, init={"m": 0}, given=first)
        return second.with_cov(esteq.cov.Bootstrap(50, seed=1)).se

    assert_allclose(errors("y ~ x + C(level)"), errors("y ~ x | level"), 1e-6)


def test_a_fixed_parameter_needs_no_equation():
    def psi(d, t):
        return hajek(d, t | {"mean": t["mean"] + t["shift"]})

    fit = esteq.fit(psi, df, init={"mean": 0, "shift": 2}, fixed=["shift"], given={"p": model})
    expected = by_hand(hajek, {"mean": 0})
    assert_allclose([fit.params[0] + 2, fit.se[0]], [*expected.params, *expected.se])


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ((1, 2), {}),
        ((1, 2), {"bounds": [(0, None), (None, 0)]}),
        ((-1, 0), {"fixed": {-1: 3.0}}),
        (("u", "v"), {"names": ["1", "2"]}),
        (("u", "v"), {"fixed": pd.Series({"v": 0})}),
        (("u", "v"), {"nuisance": None}),
    ],
)
def test_keywords_mean_the_same_parameters_as_without_given(keys, options):
    def psi(d, t, centre):
        return {keys[0]: d["y"] - centre - t[keys[0]], keys[1]: d["z"] - 1 - centre - t[keys[1]]}

    first, init = esteq.fit(lambda d, m: d["x"] - m, df, init=0), dict(zip(keys, (5, -5), strict=True))
    known = esteq.fit(lambda d, t: psi(d, t, first.params[0]), df, init=init, **options)
    second = esteq.fit(lambda d, t: psi(d, t, t["m"]), df, init=init, given={"m": first}, **options)
    assert_allclose(second.params, known.params)
    assert_allclose(pickle.loads(pickle.dumps(second)).with_cov("HC0").se, second.se)


def test_a_threshold_on_a_column_of_the_clusters_is_no_tie():
    g = np.repeat(np.arange(1000), 10)
    u = np.random.default_rng(0).normal(size=1000)[g]
    mean = esteq.fit(lambda u, m: u - m, u, init=0, cluster=g)
    below = esteq.fit(lambda u, t: (u <= t["m"]) - t["p"], u, init={"p": 0.5}, given={"m": mean})
    assert_allclose(below.se, np.sqrt((1 / 4 - 1 / (2 * np.pi)) / 1000), rtol=0.15)


def test_a_models_own_data_are_paired_with_it_whichever_rows_it_kept():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["y", "x", "z"])
    model = esteq.ols("y ~ x", frame, subset="z > 0")

    def smearing(y, X, t):
        return np.exp(y - X @ t["b"]) - t["factor"]

    def both(y, X, t):
        return model.psi(y, X, t["b"]), smearing(y, X, t)

    second = esteq.fit(smearing, *model.data, init={"factor": 1}, given={"b": model})
    stacked = esteq.fit(both, *model.data, init={"b": model.params, "factor": 1})
    assert_allclose(second.se, stacked["factor"].se)
