"""Numbered tasks give the same results wherever they run."""

import os
import threading
import time

import pytest

from esteq import _workers
from esteq._workers import run_all

HOME = os.getpid()


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(_workers, "START_UP", 0)
    monkeypatch.setattr(_workers, "WORTHWHILE", 0)
    monkeypatch.setattr(_workers, "_forgone", 0.0)


def places(task, count=40):
    """Whether each task after the first, which every worker repeats, ran in this process."""
    found = run_all(lambda i: (task(i), not i or os.getpid() == HOME), count, 2, "")
    return [value for value, _ in found], [at_home for _, at_home in found]


def test_a_quick_job_starts_no_worker():
    assert places(lambda i: i * i) == ([i * i for i in range(40)], [True] * 40)


def test_the_order_is_kept(eager):
    values, at_home = places(lambda i: i * i)
    assert values == [i * i for i in range(40)] and not at_home[-1]


def test_jobs_that_each_would_not_repay_the_start_add_up(eager, monkeypatch):
    monkeypatch.setattr(_workers, "START_UP", 0.5)
    assert not all(places(lambda i: time.sleep(0.005))[1][-1] for _ in range(5))


def test_what_cannot_be_sent_or_differs_in_a_worker_stays_here(eager):
    lock = threading.Lock()
    assert all(places(lambda i: lock.locked())[1])
    assert set(run_all(lambda i: os.getpid(), 40, 2, "")) == {HOME}


def test_an_error_is_raised_here(eager):
    with pytest.raises(ZeroDivisionError) as caught:
        run_all(lambda i: 1 / (i - 30), 40, 2, "")
    assert caught.value.__cause__ is None


def test_a_worker_that_dies(eager):
    def task(i):
        return os._exit(1) if i == 20 and os.getpid() != HOME else i

    assert run_all(task, 40, 2, "") == list(range(40))
