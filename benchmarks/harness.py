"""Time esteq beside a peer on the same work, after checking that their answers agree."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

PATIENCE = 30  # seconds, after which a peer in another process is stopped


@dataclass(frozen=True)
class Peer:
    """Another library's way to the same numbers. `run` returns what ours returns."""

    name: str
    run: Callable[[], tuple]
    target: float = 2.0  # the least that its time over ours should be
    rtol: float = 1e-5


@dataclass(frozen=True)
class Race:
    """One problem. `ours` goes from data to a tuple of arrays, usually estimates and errors."""

    problem: str
    ours: Callable[[], tuple]
    peers: list[Peer]


def design(rng, n, p):
    """An intercept and p - 1 regressors, each pair correlated 0.3."""
    X = np.sqrt(0.7) * rng.standard_normal((n, p))
    X += np.sqrt(0.3) * rng.standard_normal((n, 1))
    X[:, 0] = 1
    return X


def best_time(run, budget=1.0):
    """The answer, and the least time of as many runs as fit in `budget` seconds (at least three if quick)."""
    times, started = [], time.perf_counter()
    gc.collect()
    while not times or time.perf_counter() - started < budget or (len(times) < 3 and times[0] < 5):
        begin = time.perf_counter()
        answer = run()
        times.append(time.perf_counter() - begin)
    return answer, min(times)


def run_race(race):
    """Yield (peer, our time, its time) for each peer. The time of one that was stopped is None."""
    answer, ours = best_time(race.ours)
    for peer in race.peers:
        try:
            theirs, seconds = best_time(peer.run)
        except TimeoutError:
            theirs, seconds = (), None
        for mine, other in zip(answer, theirs, strict=False):
            mine, other = np.asarray(mine, float), np.asarray(other, float)
            where = f"{race.problem}: {peer.name} disagrees"
            np.testing.assert_allclose(other, mine, peer.rtol, peer.rtol * abs(mine).mean(), err_msg=where)
        yield peer, ours, seconds
