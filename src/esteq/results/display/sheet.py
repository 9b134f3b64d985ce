"""One description of a display, rendered as text or as HTML."""

from __future__ import annotations

import html
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from esteq.results.display.numbers import aligned
from esteq.results.frozen import Stored

MOST_ROWS = 60
_RULE = "1px solid rgba(128,128,128,.6)"  # grey and translucent, to suit any theme
_CELL = "padding:.15em .7em;border:none;background:none;color:inherit;vertical-align:baseline;"


def printable(text: str) -> str:
    """Text on one line, with control characters spelt out."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


def shortened(text: str, most: int = 48) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}...{text[2 - most // 2 :]}"


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def shown_rows(count: int, most: int | None) -> list[int | None]:
    """The positions to display, with None where some are left out."""
    if most is None or count <= most:
        return list(range(count))
    return [*range(most // 3), None, *range(count - most // 6, count)]


@dataclass(frozen=True, repr=False)
class Sheet(Stored, kind="Sheet"):
    """A title, a table whose first column holds names, labelled facts, and notes."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    facts: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    rule: int | None = None  # draw a line above this row

    def _cells(self) -> list[Sequence[str]]:
        padded = [[*row, *[""] * (len(self.header) - len(row))] for row in self.rows]
        names, *columns = zip(*padded[: self.rule], strict=True)
        return [*zip(names, *map(aligned, columns), strict=True), *padded[len(names) :]]

    def _text_table(self) -> list[str]:
        table = [[shortened(cell) for cell in row] for row in (self.header, *self._cells())]
        widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
        lines = []
        for name, *cells in table:
            right = (" " * (width + 2 - _width(c)) + c for c, width in zip(cells, widths[1:], strict=True))
            lines.append((name + " " * (widths[0] - _width(name)) + "".join(right)).rstrip())
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        if self.rule is not None:
            lines.insert(self.rule + 1, rule)
        return [lines[0], rule, *lines[1:], rule]

    def __repr__(self) -> str:
        table = self._text_table() if self.rows else []
        lines = [printable(self.title), *table] if self.title else table
        indent = max((len(label) + 2 for label, _ in self.facts), default=0)
        paragraphs = [(label.ljust(indent), text) for label, text in self.facts]
        for lead, text in [*paragraphs, *(("", note) for note in self.notes)]:
            parts = [part for line in text.splitlines() for part in textwrap.wrap(line, 88 - len(lead))]
            lines += [(" " * len(lead) if i else lead) + part for i, part in enumerate(parts)]
        return "\n".join(lines)

    def _html_table(self) -> str:
        def line(cells: Sequence[str], tag: str, style: str, row_style: str = "") -> str:
            name, *rest = (html.escape(shortened(cell, 120)) for cell in cells)
            start = f'<th style="{_CELL}text-align:left;font-weight:normal;white-space:nowrap">{name}</th>'
            others = "".join(f'<{tag} style="{_CELL}text-align:right;{style}">{c}</{tag}>' for c in rest)
            return f'<tr style="background:none;{row_style}">{start}{others}</tr>'

        head = line(self.header, "th", "font-weight:600", f"border-bottom:{_RULE}")
        digits, above = (
            "font-family:ui-monospace,Menlo,Consolas,monospace;white-space:pre",
            f"border-top:{_RULE}",
        )
        body = (
            line(row, "td", digits, above if i == self.rule else "") for i, row in enumerate(self._cells())
        )
        return (
            '<table style="border-collapse:collapse;table-layout:auto;width:auto;margin:.4em 0;color:inherit;'
            f'font-size:inherit;border:none;{above};border-bottom:{_RULE}">'
            f"<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
        )

    def _repr_html_(self) -> str:
        facts = "".join(
            f'<span style="opacity:.7">{html.escape(label)}</span><span>{html.escape(text)}</span>'
            for label, text in self.facts
        )
        notes = "".join(f'<div style="margin-top:.3em">{html.escape(note)}</div>' for note in self.notes)
        return (
            '<div class="esteq tex2jax_ignore mathjax_ignore" style="overflow-x:auto;line-height:1.4">'
            f'<div style="font-weight:600">{html.escape(self.title)}</div>'
            f"{self._html_table() if self.rows else ''}"
            '<div style="font-size:.9em;white-space:pre-wrap;max-width:56em">'
            f'<div style="display:grid;grid-template-columns:max-content 1fr;gap:0 1em">{facts}</div>'
            f"{notes}</div></div>"
        )


class Displayed:
    """Text and notebook displays for anything that can describe itself as a `Sheet`."""

    def _sheet(self) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._sheet())

    def _repr_html_(self) -> str:
        return self._sheet()._repr_html_()
