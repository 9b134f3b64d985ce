"""Put the races' results in docs/benchmarks.md, its figure and the README."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGE, README, FIGURE = ROOT / "docs/benchmarks.md", ROOT / "README.md", ROOT / "docs/assets/benchmarks.png"
HEAD = "| Problem | esteq | Peer | Its time | Ratio |\n|---|--:|---|--:|--:|\n"
TABLE = re.compile(rf"(?<={re.escape(HEAD)})(?:\|.*\n)*")


class Row(NamedTuple):
    problem: str
    ours: str
    peer: str
    theirs: str
    ratio: str

    def __str__(self):
        return f"| {' | '.join(self)} |"

    @property
    def race(self):
        return self.problem, self.peer


def parsed(table):
    return [Row(*line[2:-2].split(" | ")) for line in table.splitlines()]


def write(fresh, *, whole):
    """The page's last table has every race. Any other, and the README's, keeps its own choice of them."""
    *_, last = TABLE.findall(PAGE.read_text())
    every = {row.race: row for row in [*([] if whole else parsed(last)), *fresh]}

    def updated(match):
        rows = every.values() if match[0] == last else (every[row.race] for row in parsed(match[0]))
        return "".join(f"{row}\n" for row in rows)

    for file in PAGE, README:
        file.write_text(TABLE.sub(updated, file.read_text()))
    draw(parsed(TABLE.search(PAGE.read_text())[0]))


def draw(rows):
    """A bar for each ratio, from 1 on a logarithmic axis."""
    ratios = [float(re.sub(r"[^\d.]", "", row.ratio)) for row in rows]
    figure = Figure((9, 0.9 + 0.42 * len(rows)), layout="constrained")
    ax = figure.subplots()
    colours = ["#0072B2" if ratio >= 1 else "#D55E00" for ratio in ratios]
    bars = ax.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    ax.bar_label(bars, [row.ratio for row in rows], padding=3, fontsize="small")
    ax.set_yticks(range(len(rows)), [f"{row.problem}\nagainst {row.peer}" for row in rows], fontsize="small")
    ax.set(xscale="log", xlim=(min(*ratios, 1) / 2, 3 * max(ratios)), ylim=(len(rows) - 0.4, -0.6))
    ax.set_xlabel("The peer's time over esteq's")
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.axvline(1, color="grey", linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(FIGURE, dpi=110)
