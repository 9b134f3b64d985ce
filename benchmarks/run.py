"""Print the benchmark table. Each module in races/ has a generator `races()`.

Usage: python benchmarks/run.py [--write] [MODULE[:WORDS] ...]
"""

import argparse
import importlib
import re
import warnings
from pathlib import Path

from harness import PATIENCE, run_race

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
README = HERE.parent / "README.md"
HEAD = "| Problem | esteq | Peer | Its time | Ratio | Target |\n|---|--:|---|--:|--:|--:|"


def shown(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def rows(choice):
    module, _, words = choice.partition(":")
    for race in importlib.import_module(f"races.{module}").races():
        if words.lower() in race.problem.lower():
            for peer, ours, theirs in run_race(race):
                over, theirs = ("over ", PATIENCE) if theirs is None else ("", theirs)
                ratio = theirs / ours
                target = f"{peer.target:.2g}×" + (" **missed**" if ratio < peer.target else "")
                times = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
                cells = race.problem, shown(ours), peer.name, over + shown(theirs), f"{over}{times}×", target
                yield f"| {' | '.join(cells)} |"


def write(table):
    """Replace the table in the docs, and those of its rows that the README repeats without their target."""

    def race(row):
        return tuple(row.split(" | ")[0:3:2])

    fresh = {race(row): row for row in table}
    old = re.compile(re.escape(HEAD) + r"(\n\|.*)*")
    PAGE.write_text(old.sub(lambda _: "\n".join([HEAD, *table]), PAGE.read_text()))
    lines = README.read_text().split("\n")
    README.write_text(
        "\n".join(fresh[race(x)].rsplit("| ", 1)[0] + "|" if race(x) in fresh else x for x in lines)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*")
    parser.add_argument("--write", action="store_true", help="replace the table in the docs")
    arguments = parser.parse_args()
    everything = sorted(
        (file.stem for file in (HERE / "races").glob("*.py")), key=lambda m: (m != "engine", m)
    )
    warnings.simplefilter("ignore")
    table = [HEAD]
    print(HEAD)
    for choice in arguments.modules or everything:
        for row in rows(choice):
            print(row, flush=True)
            table.append(row)
    if arguments.write:
        write(table[1:])


if __name__ == "__main__":
    main()
