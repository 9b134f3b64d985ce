"""Run the races, and mark those that miss their targets. Each module in races/ has a generator `races()`.

Usage: python benchmarks/run.py [--write] [MODULE[:WORDS] ...]
"""

import argparse
import importlib
import warnings
from pathlib import Path

from harness import PATIENCE, run_race
from page import Row, write


def shown(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def rows(choice):
    """Each row of the page, with its target if it has missed that."""
    module, _, words = choice.partition(":")
    for race in importlib.import_module(f"races.{module}").races():
        if words.lower() in race.problem.lower():
            for peer, ours, theirs in run_race(race):
                over, theirs = ("over ", PATIENCE) if theirs is None else ("", theirs)
                ratio = theirs / ours
                times = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
                row = Row(race.problem, shown(ours), peer.name, over + shown(theirs), f"{over}{times}×")
                yield row, peer.target if ratio < peer.target else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*")
    parser.add_argument("--write", action="store_true", help="put these rows in the docs and the README")
    arguments = parser.parse_args()
    modules = [file.stem for file in (Path(__file__).parent / "races").glob("*.py")]
    warnings.simplefilter("ignore")
    table = []
    for choice in arguments.modules or sorted(modules, key=lambda name: (name != "engine", name)):
        for row, missed in rows(choice):
            print(row, f"misses {missed:.2g}×" if missed else "", flush=True)
            table.append(row)
    if arguments.write:
        write(table, whole=not arguments.modules)


if __name__ == "__main__":
    main()
