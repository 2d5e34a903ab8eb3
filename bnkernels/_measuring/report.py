"""What `summary`, `compare` and `tune` return."""

import copy
import html
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

WIDTH = 100


class Code(NamedTuple):
    text: str


Table = Sequence[Sequence[str]]  # its first row is the heading
Part = str | Code | Table


class Report:
    """Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self, title: str, parts: Sequence[Part], facts: dict[str, Any]) -> None:
        self._title, self._parts, self._facts = title, parts, facts

    def to_dict(self) -> dict[str, Any]:
        """The same findings as plain values, which `json.dumps` takes."""
        return copy.deepcopy(self._facts)

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, (self._title, *self._parts)))

    def _repr_html_(self) -> str:
        return f"<h4>{html.escape(self._title)}</h4>" + "".join(map(_as_html, self._parts))


def _as_text(part: Part) -> str:
    if isinstance(part, str):
        return textwrap.fill(part, WIDTH, break_long_words=False, break_on_hyphens=False)
    if isinstance(part, Code):
        return textwrap.indent(part.text, "    ")
    widths = [max(map(len, column)) for column in zip(*part)]
    rows = [part[0], ["-" * width for width in widths], *part[1:]]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _as_html(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{html.escape(part)}</p>"
    if isinstance(part, Code):
        return f"<pre>{html.escape(part.text)}</pre>"

    def row(cells: Sequence[str], tag: str) -> str:
        inner = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    return f"<table>{row(part[0], 'th')}{''.join(row(cells, 'td') for cells in part[1:])}</table>"


def show_progress(text: str) -> None:
    print(f"bnkernels: {text}", file=sys.stderr, flush=True)
