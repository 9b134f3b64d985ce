"""Each ready-made equation beside delicatessen's, from data to estimates and sandwich errors."""

import sys
from functools import partial
from pathlib import Path

from harness import Peer, Race

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from catalogue import cases

# delicatessen takes seconds for these at 200 rows, so 100,000 would outlast the rest of the table.
SMALLER = ("ee_beta_regression", "ee_tobit", "ee_aft:lognormal")


def leading(case, size):
    return tuple(values[:size] for values in case.theirs())


def races():
    samples = {n: cases(n) for n in (200, 100_000)}
    for name in samples[100_000]:
        n = 200 if name in SMALLER else 100_000
        case = samples[n][name]
        peer = Peer("delicatessen", partial(leading, case, len(case.ours()[0])), target=10, rtol=1e-3)
        yield Race(f"`{name}`, {n:,} rows", case.ours, [peer])
