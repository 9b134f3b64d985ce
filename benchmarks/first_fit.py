"""Each of delicatessen's own equations on a small sample, fitted once by either library.

esteq has then never seen the ψ, and has no analysis of it to reuse.

Usage: python benchmarks/first_fit.py
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np

import esteq
from esteq.compiler.plans import plan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from catalogue import cases

ROWS, COLUMNS = 400, 3
REPEATS = 7


def seconds(run):
    """The least processor time of a few runs, before each of which esteq forgets what it has compiled."""
    times = []
    while len(times) < REPEATS and sum(times) < 1:
        plan._facts_of.cache_clear()
        begin = time.process_time()
        run()
        times.append(time.process_time() - begin)
    return min(times)


def main():
    warnings.simplefilter("ignore")
    ratios = {}
    for name, case in cases(ROWS, COLUMNS).items():
        start = np.ravel(case.init if case.peer_init is None else case.peer_init)
        try:
            ours = seconds(lambda case=case, start=start: esteq.fit(case.peer, init=start).se)
        except esteq.EsteqError as error:
            print(f"{name}: refused. {error}")
            continue
        ratios[name] = seconds(case.theirs) / ours
        print(f"{name}: {1e3 * ours:.1f} ms, {ratios[name]:.2f}×")
    values, worst = np.array(list(ratios.values())), min(ratios, key=ratios.get)
    print(f"Median {np.median(values):.2f}×; slower in {(values < 1).sum()} of {len(values)}")
    print(f"Worst {ratios[worst]:.2f}×, for {worst}")


if __name__ == "__main__":
    main()
