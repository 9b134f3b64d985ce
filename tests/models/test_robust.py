"""Robust regression against R's rlm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import reference

import esteq

FORMULA = "loss ~ air + water + acid"


@pytest.mark.parametrize("loss", ["huber", "bisquare"])
def test_the_mad_scale_matches_r(loss):
    frame, r = reference(f"{loss}_stackloss")
    fit = esteq.robust(FORMULA, frame, loss=loss, scale="mad")
    assert_allclose([*fit.params, fit.scale], [*r["coef"], r["scale"]], 1e-7)
    assert_allclose(fit.se, r["se_HC0_scale_fixed"], 1e-7)
    assert_allclose(fit.with_cov("model").se, r["se_summary_rlm"], 1e-7)
    assert_allclose(esteq.robust(FORMULA, frame, loss=loss, scale=r["scale"]).params, r["coef"], 1e-7)


def test_the_joint_scale_matches_r():
    frame, r = reference("huber_proposal2_stackloss")
    fit = esteq.robust(FORMULA, frame)
    assert fit.names[-1] == "scale"
    assert_allclose(fit.params, r["coef"], 1e-7)
    assert_allclose(fit.se, r["se_HC0_observed"], 1e-7)
    assert_allclose(fit.predict(frame).params, frame.loss - fit.residuals)


@pytest.mark.parametrize("scale", ["joint", "mad"])
@pytest.mark.parametrize("loss", ["huber", "bisquare"])
def test_the_size_of_a_gross_outlier_does_not_matter(loss, scale):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(100), rng.normal(size=100)])
    y, wild = X @ [1, 2] + rng.normal(size=100), np.arange(100) < 8
    near, far = (esteq.robust(np.where(wild, size, y), X, loss=loss, scale=scale) for size in (1e2, 1e9))
    assert_allclose([*near.params, *near.se], [*far.params, *far.se], 1e-6)
    assert near.robust_weights[wild].max() < 0.05


@pytest.mark.parametrize("scale", ["joint", "mad"])
def test_freq_repeats_rows(scale):
    frame, _ = reference("huber_stackloss")
    freq = np.arange(len(frame)) % 3
    fit = esteq.robust(FORMULA, frame, freq=freq, scale=scale, cov="model")
    long = esteq.robust(FORMULA, frame.loc[frame.index.repeat(freq)], scale=scale, cov="model")
    assert_allclose([*fit.params, *fit.se], [*long.params, *long.se], 1e-7)


@pytest.mark.parametrize("scale", ["joint", "mad"])
@pytest.mark.parametrize("level", [0, 5])
def test_a_scale_of_zero_is_refused(scale, level):
    with pytest.raises(esteq.IdentificationError, match="scale is zero"):
        esteq.robust("y ~ 1", {"y": level + np.r_[np.zeros(18), 3, 9]}, scale=scale)


@pytest.mark.parametrize("options", [{"loss": "hubr"}, {"scale": "madd"}, {"scale": 0}, {"k": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(esteq.InputError, match=next(iter(options))):
        esteq.robust(FORMULA, reference("huber_stackloss")[0], **options)
