"""`stack` and `given=` equal the same equations stacked by hand, under every covariance that they accept."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq.cov import HAC, Bootstrap, Cluster, Conley, DriscollKraay, Jackknife, Survey

N = 90


def people(seed):
    rng = np.random.default_rng(seed)
    df = pd.DataFrame(rng.normal(size=(N, 3)), columns=["x", "z", "e"])
    df["a"] = 1.0 * (rng.random(N) < expit(df.x / 2))
    df["y"] = 1 + df.x + df.a + df.z / 2 + df.e * (1 + df.a)
    df["g"], df["h"], df["time"] = rng.permutation(N) % 18, rng.permutation(N) % 10, rng.permutation(N)
    df["stratum"], df["id"] = df.g % 3, [f"p{i}" for i in range(N)]
    df["lat"], df["lon"] = rng.uniform(0, 10, (2, N))
    df["w1"], df["w2"], df["f"] = *rng.uniform(1, 3, (2, N)), rng.integers(1, 4, N)
    return df, rng


def covariances(column):
    return {
        **{
            name: {"cov": name} for name in ("HC0", "HC1", "HC2", "HC3", "HC4", "HC4m", "HC5", "small-sample")
        },
        **{
            kind: {"cluster": column("g"), "cov": kind} for kind in ("CR0", "CR1", "CR1S", "CR2", "CR3", "FG")
        },
        "two-way": {"cov": Cluster(column("g"), column("h"), clip=False)},
        "HAC": {"cov": HAC(3, time=column("time"))},
        "automatic HAC": {"cov": HAC(time=column("time"), prewhite=True)},
        "Driscoll-Kraay": {"cov": DriscollKraay(column("g"), 2)},
        "Conley": {"cov": Conley(column("lat"), column("lon"), 150)},
        "survey": {"cov": Survey(column("stratum"), column("g"))},
        "jackknife": {"cov": Jackknife(workers=1)},
        "cluster jackknife": {"cov": Jackknife(column("g"), workers=1)},
        "bootstrap": {"cov": Bootstrap(8, seed=1, workers=1)},
        "cluster bootstrap": {"cov": Bootstrap(8, "bayesian", cluster=column("g"), seed=1, workers=1)},
        "wild": {"cov": Bootstrap(20, "wild", cluster=column("g"), seed=1)},
    }


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def propensity(d, beta):
    X = design(d["x"])
    return X * (d["a"] - expit(X @ beta))[:, None]


def weighted_effect(d, t):
    p, X = expit(design(d["x"]) @ t["first"]), design(d["a"])
    return X * ((d["a"] / p + (1 - d["a"]) / (1 - p)) * (d["y"] - X @ t["second"]))[:, None]


def regression(d, t):
    X = design(d["a"])
    return X * (d["y"] - X @ t["second"])[:, None]


def samples(layout, seed):
    """All the people; the two frames, with what each fit is told; and how much each person counts in each."""
    df, rng = people(seed)
    first, second, units = df, df, None
    if layout == "shuffled":
        second, units = df.sample(frac=1, random_state=seed), "rows"
    elif layout != "same":
        second = df.iloc[rng.permutation(N)[:70]].reset_index(drop=True)
        units = "id" if layout == "weighted" else {"first": df.id.to_numpy(), "second": second.id.tolist()}
    options, counts = [{}, {}], [np.ones(N), 1.0 * df.id.isin(second.id).to_numpy()]
    if layout == "weighted":
        first = df.assign(w1=df.w1 * (df.index % 9 > 0) + df.w1 * ~df.id.isin(second.id))
        options, counts = [{"weights": first.w1}, {"weights": second.w2}], [first.w1, counts[1] * df.w2]
    if layout == "repeated":
        options = [{"freq": first.f}, {"freq": second.f}]
    return df, first, second, units, options, [np.asarray(count)[:, None] for count in counts]


LAYOUTS = ["same", "shuffled", "partly shared", "weighted", "repeated"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("two_step", [False, True])
def test_every_covariance(layout, two_step):
    df, first, second, units, options, counts = samples(layout, LAYOUTS.index(layout))
    psi, start = weighted_effect if two_step else regression, np.zeros(2)
    hand = esteq.fit(
        lambda d, c1, c2, t: {"first": c1 * propensity(d, t["first"]), "second": c2 * psi(d, t)},
        df, *counts, init={"first": start, "second": start}, freq=df.f if layout == "repeated" else None,
    )  # fmt: skip
    model = esteq.glm("a ~ x", first, family="binomial", **options[0])
    if two_step:
        later = esteq.fit(
            psi, second, init={"second": start}, given={"first": model}, units=units, **options[1]
        )
        assert_allclose(later.cov, hand["second"].cov, rtol=1e-8)
        joined = esteq.stack({"first": model, "second": later})
    else:
        joined = esteq.stack(
            {"first": model, "second": esteq.ols("y ~ a", second, **options[1])}, units=units
        )
    assert_allclose(joined.params, hand.params, rtol=1e-8)
    assert joined.nobs == hand.nobs
    assert_allclose(joined.influence, hand.influence, rtol=1e-7, atol=1e-8)
    by_value = covariances(df.__getitem__)
    for name, asked in covariances(str).items():
        ours, theirs = joined.with_cov(**asked), hand.with_cov(**by_value[name])
        scale = np.outer(theirs.se, theirs.se)
        assert_allclose(ours.cov / scale, theirs.cov / scale, atol=1e-8, rtol=0, err_msg=name)
        if name != "CR2" or layout != "weighted":  # whose working model differs when psi holds the weights
            assert_allclose(ours.df, theirs.df, rtol=1e-6, err_msg=name)
    if two_step:
        assert_allclose(
            later.with_cov("CR3", cluster="g").se, hand.with_cov("CR3", cluster=df.g).se[2:], 1e-8
        )
    if layout in ("weighted", "repeated"):
        bootstrap = Bootstrap(9, seed=1, workers=1)
        limits = [fit.with_cov(bootstrap).conf_int(0.6, method="bootstrap-t") for fit in (joined, hand)]
        assert_allclose(*limits, rtol=1e-7)
    loaded = pickle.loads(pickle.dumps(joined.with_cov(cluster="g")))
    assert_allclose(loaded.with_cov("CR3").cov, hand.with_cov("CR3", cluster=df.g).cov, rtol=1e-7)


@pytest.mark.parametrize("two_step", [False, True])
def test_independent_samples(two_step):
    first, second = people(1)[0], people(2)[0].iloc[:60]
    both, psi = pd.concat([first, second], ignore_index=True), weighted_effect if two_step else regression
    is_first = (both.index < N)[:, None] * 1.0
    hand = esteq.fit(
        lambda d, c, t: {"first": c * propensity(d, t["first"]), "second": (1 - c) * psi(d, t)},
        both, is_first, init={"first": np.zeros(2), "second": np.zeros(2)},
    )  # fmt: skip
    model = esteq.glm("a ~ x", first, family="binomial")
    given = {"given": {"first": model}, "units": "independent"} if two_step else {}
    later = esteq.fit(psi, second, init={"second": np.zeros(2)}, **given)
    joined = esteq.stack({"first": model, "second": later}, units="independent")
    assert_allclose(joined.cov, hand.cov, atol=1e-10)
    by_value = covariances(both.__getitem__)
    for name, asked in covariances(str).items():
        if name == "automatic HAC":
            continue  # most of its periods would be half empty
        assert_allclose(
            joined.with_cov(**asked).cov, hand.with_cov(**by_value[name]).cov, atol=1e-9, err_msg=name
        )


def test_a_different_freq_is_as_if_the_rows_were_repeated():
    df, rng = people(3)
    df["f2"] = rng.integers(0, 4, N)
    long = df.loc[df.index.repeat(np.maximum(df.f, df.f2))]
    turn = long.groupby("id").cumcount()
    long = long.assign(c1=1.0 * (turn < long.f), c2=1.0 * (turn < long.f2)).reset_index(drop=True)
    hand = esteq.fit(
        lambda d, t: (d["c1"][:, None] * propensity(d, t["first"]), d["c2"][:, None] * regression(d, t)),
        long, init={"first": np.zeros(2), "second": np.zeros(2)},
    )  # fmt: skip
    fits = {
        "first": esteq.glm("a ~ x", df, family="binomial", freq="f"),
        "second": esteq.ols("y ~ a", df, freq="f2"),
    }
    joined = esteq.stack(fits)
    for asked in {"cov": "HC1"}, {"cov": "HC3"}, {"cluster": "g", "cov": "CR2"}, {"cov": Jackknife()}:
        assert_allclose(joined.with_cov(**asked).cov, hand.with_cov(**asked).cov, atol=1e-9)


def test_visits_and_people():
    df, rng = people(4)
    visits = df.iloc[rng.integers(70, size=250)][["id", "x"]].reset_index(drop=True)
    visits["v"] = visits.x + rng.normal(size=250)
    totals = visits.groupby("id").v.agg(["sum", "count"]).reindex(df.id).fillna(0).to_numpy()
    hand = esteq.fit(lambda s, y, t: (s[:, 0] - s[:, 1] * t[0], y - t[1]), totals, df.y, init=[0, 0])
    fits = {"visits": esteq.ols("v ~ 1", visits), "people": esteq.ols("y ~ 1", df)}
    joined = esteq.stack(fits, units="id")
    assert_allclose(joined.cov, hand.cov)
    for asked in {"cov": "HC3"}, {"cov": Jackknife()}:
        assert_allclose(joined.with_cov(**asked).cov, hand.with_cov(**asked).cov)
    assert_allclose(joined.with_cov(cluster="g").cov, hand.with_cov(cluster=df.g).cov)
    declared = esteq.stack(fits | {"visits": fits["visits"].with_cov(cluster="id")}, units="id")
    assert_allclose(declared.cov, hand.cov * N / (N - 1))
    with pytest.raises(esteq.CovarianceError, match="several rows"):
        joined.with_cov(
            cluster={"visits": np.arange(250) % 20, "people": df.id.where(~df.id.isin(visits.id))}
        )
