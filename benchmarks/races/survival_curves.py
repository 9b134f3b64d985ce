"""Kaplan-Meier curves in two arms, from a frame to the estimates and 95% limits at some times."""

from functools import partial

import numpy as np
import pandas as pd
from harness import Peer, Race
from lifelines import KaplanMeierFitter

import esteq

TIMES = [90, 180, 365]


def simulated(n, whole_days):
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=n)
    death, lost = rng.exponential(300 + 100 * arm), rng.exponential(900, n)
    days = np.minimum(death, lost)
    return pd.DataFrame(
        {"days": np.ceil(days) if whole_days else days, "died": (death < lost) * 1, "arm": arm}
    )


def ours(frame):
    found = esteq.survival("Surv(days, died) ~ arm", frame).at(TIMES)
    return found.params, found.conf_int()


def lifelines(frame):
    """Its limits are Greenwood's on the same scale. It finds them at every step, whatever is asked for."""
    fits = [KaplanMeierFitter().fit(arm.days, arm.died) for _, arm in frame.groupby("arm")]
    limits = [fit.confidence_interval_.reindex(TIMES, method="ffill") for fit in fits]
    return np.concatenate([fit.predict(TIMES) for fit in fits]), np.vstack(limits)


def races():
    for n, whole_days in (500, True), (100_000, True), (100_000, False):
        frame, times = simulated(n, whole_days), "whole days" if whole_days else "no ties"
        peer = Peer("lifelines", partial(lifelines, frame), 2 if n > 500 else 1)
        yield Race(f"survival curves, {times}, {n:,} rows", partial(ours, frame), [peer])
