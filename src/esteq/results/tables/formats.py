"""A table as text, HTML, Markdown or LaTeX. Whatever the user wrote stays text in each."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from esteq.results.display.sheet import Displayed, Sheet, printable
from esteq.results.frozen import Stored

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # which would otherwise be options of the \\ before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "²": r"\textsuperscript{2}",
    "×": r"$\times$",
}
_NOTE_WIDTH = 70  # characters; LaTeX breaks no line inside a cell, and a long one would stretch the table
_NUMBER = re.compile(r"(\(?)(-?[\d,]+)(\.\d+)?(?:e([-+]\d+))?(\)?)(\**)")


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))


def _latex_number(text: str) -> tuple[str, str] | None:
    """A number in mathematics, as the parts before and after where its decimal point is."""
    if not (number := _NUMBER.fullmatch(text)):
        return None
    opening, whole, fraction, power, closing, stars = number.groups("")
    power, stars = power and rf" \times 10^{{{int(power)}}}", stars and f"{{}}^{{{stars}}}"
    return opening + whole.replace(",", "{,}"), fraction + power + closing + stars


def _latex_column(cells: Sequence[str]) -> list[str]:
    """The cells of a right-justified column, with their decimal points in line.

    Each number's tail is set without width, in front of an invisible copy of the longest tail.
    """
    parts = [_latex_number(cell) for cell in cells]
    longest = max((part[1] for part in parts if part), key=_printed_length, default="")

    def padded(head: str, tail: str) -> str:
        if re.sub(r"\d", "0", tail) == re.sub(r"\d", "0", longest):
            return f"${head}{tail}$"
        return rf"${head}$\rlap{{${tail or '{}'}$}}\hphantom{{${longest}$}}"

    return [
        _latex_cell(cell) if part is None else padded(*part) for cell, part in zip(cells, parts, strict=True)
    ]


def _latex_cell(text: str) -> str:
    """An interval in mathematics, so that its minus signs are no hyphens. Anything else is text."""
    if text[:1] + text[-1:] == "[]":
        ends = [_latex_number(end) for end in text[1:-1].split(", ")]
        if all(ends):
            return "$[" + r",\ ".join("".join(end) for end in ends if end) + "]$"
    return _latex(text)


def _printed_length(mathematics: str) -> int:
    return len(re.sub(r"[{}^]|times", "", mathematics))


def _markdown(text: str) -> str:
    entities = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", entities)


@dataclass(frozen=True, repr=False)
class Table(Stored, Displayed, kind="Table"):
    """What `table` returns. It displays as text, and as HTML in a notebook."""

    sheet: Sheet

    def _sheet(self) -> Sheet:
        return self.sheet

    def to_text(self) -> str:
        return repr(self.sheet)

    def to_html(self) -> str:
        return self.sheet._repr_html_()

    def _tabulated(self, header: list[str], rows: list[list[str]], style: str) -> str:
        from tabulate import tabulate

        sides = ["left"] + ["right"] * (len(header) - 1)
        return tabulate(rows, header, style, disable_numparse=True, colalign=sides)

    def to_markdown(self) -> str:
        """A pipe table."""
        header, *rows = ([_markdown(cell) for cell in row] for row in (self.sheet.header, *self.sheet.rows))
        title, notes = (
            [_markdown(text) for text in texts if text] for texts in ([self.sheet.title], self.sheet.notes)
        )
        return "\n\n".join([*title, self._tabulated(header, rows, "pipe"), *notes])

    def to_latex(self) -> str:
        """A `tabular` environment, which needs the booktabs package. With a title, it is inside a `table`."""
        sheet = self.sheet
        (names, *columns), below = zip(*sheet.rows[: sheet.rule], strict=True), sheet.rows[sheet.rule :]
        rows = [list(row) for row in zip(map(_latex, names), *map(_latex_column, columns), strict=True)]
        rows += [[_latex(name), *(_latex_column([cell])[0] for cell in cells)] for name, *cells in below]
        begin, _, head, _, *body, _, end = self._tabulated(
            [_latex(cell) for cell in sheet.header], rows, "latex_raw"
        ).splitlines()
        middle = [line for part in (body[: sheet.rule], body[sheet.rule :]) for line in (r"\midrule", *part)]
        notes = [
            rf"\multicolumn{{{len(sheet.header)}}}{{l}}{{\footnotesize {_latex(line)}}} \\"
            for note in sheet.notes
            for line in textwrap.wrap(note, _NOTE_WIDTH)
        ]
        lines = [begin, r"\toprule", head, *middle, r"\bottomrule", *notes, end]
        if sheet.title:
            lines = [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex(sheet.title)}}}",
                *lines,
                r"\end{table}",
            ]
        return "\n".join(lines)
