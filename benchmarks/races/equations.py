"""Each ready-made equation beside delicatessen's, from data to estimates and sandwich errors."""

import sys
from pathlib import Path

from harness import Peer, Race

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from catalogue import cases


def races():
    for name, case in cases(100_000).items():
        size = len(case.ours()[0])

        def theirs(case=case, size=size):
            return tuple(values[:size] for values in case.theirs())

        yield Race(f"`{name}`, 100,000 rows", case.ours, [Peer("delicatessen", theirs, target=10, rtol=1e-3)])
