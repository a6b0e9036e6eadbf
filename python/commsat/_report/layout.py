"""A report's graphs as text and as a web page."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from html import escape
from typing import Any

Graph = dict[str, Any]

_HEADINGS = ["function", "phase", "cluster", "before", "after", "sent", "predicted time"]
_BYTES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_MICROSECONDS = {"us": 1, "ms": 10**3, "s": 10**6}


def text(graphs: Sequence[Graph]) -> str:
    if not graphs:
        return "commsat has compiled no graph with collectives."
    details = filter(None, map(_details, graphs))
    return "\n\n".join([_table([_HEADINGS, *map(_row, graphs)]), *details])


def page(graphs: Sequence[Graph], pictures: Sequence[Sequence[str]]) -> str:
    """`pictures` has, for each graph, the pages of its plans."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>commsat report</title>',
        "<style>:root { color-scheme: light dark; font-family: system-ui }</style>",
        f"<h1>commsat report</h1><pre>{escape(text(graphs))}</pre>",
    ]
    for graph, pages in zip(graphs, pictures, strict=True):
        title = f"<summary>The plan of {escape(_title(graph))}</summary>"
        parts += [f"<details>{title}{frame(each)}</details>" for each in pages]
    return "\n".join(parts) + "</html>\n"


def frame(page: str) -> str:
    """In a frame, a page's styles and script cannot touch the page or notebook around it."""
    style = "width: 100%; height: 720px; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'


def _row(graph: Graph) -> list[str]:
    sides = graph["before"], graph["after"]

    def change(name: str, units: dict[str, int]) -> str:
        figures = (side[name] for side in sides[: 1 if graph["kept"] else 2])
        return " -> ".join(_amount(x, units) for x in figures if x is not None)

    before, after = (
        ", ".join(f"{count} {kind}" for kind, count in side["collectives"].items()) or "none"
        for side in sides
    )
    names = [graph["function"], graph["phase"], graph["cluster"]]
    figures = [change("wire_bytes", _BYTES), change("time_us", _MICROSECONDS)]
    return [*names, before, "kept" if graph["kept"] else after, *figures]


def _amount(x: float, units: dict[str, int]) -> str:
    unit = [name for name, size in units.items() if size <= max(x, 1)][-1]
    return f"{x / units[unit]:.1f} {unit}"


def _details(graph: Graph) -> str:
    """Collectives from the same line, as in a stack of layers, are shown once."""
    lines = [f"kept: {graph['kept']}"] if graph["kept"] else []
    reasons: dict[tuple[str, str], list[str]] = {}
    for left in graph["left"]:
        reasons.setdefault((left["collective"], left["source"]), []).append(left["reason"])
    for (kind, source), each in reasons.items():
        lines.append(f"{len(each)} {kind} left" + (f" at {source}" if source else ""))
        lines += [textwrap.indent(each[0], "  ")] * (each[0] != graph["kept"])
    return "\n".join([_title(graph), *(textwrap.indent(x, "  ") for x in lines)]) if lines else ""


def _title(graph: Graph) -> str:
    return f"{graph['function']}, {graph['phase']}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
