"""What the backend has done in this process. Needs no PyTorch, and never communicates."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from commsat._options import StrPath

from . import layout
from .record import Finding, Findings, Launch, Record

__all__ = ["RECORDS", "Finding", "Findings", "Launch", "Record", "Report", "report"]

RECORDS: list[Record] = []
"""One for each graph with collectives, in the order of compilation."""


class Report:
    """What `report` returns. It prints as a table, and is drawn in a notebook."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = list(records)

    @property
    def graphs(self) -> list[dict[str, Any]]:
        """Each has `function`, `phase`, `cluster`, `before`, `after`, `kept` and `left`."""
        return [record.as_dict() for record in self._records]

    def html(self) -> str:
        """One self-contained page with the table, and each graph's pictures."""
        return layout.page(self.graphs, [record.pages for record in self._records])

    def save(self, path: StrPath) -> None:
        """Writes the page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return layout.text(self.graphs)

    def _repr_html_(self) -> str:
        return layout.frame(self.html())


def report() -> Report:
    """What the backend has done with each graph that has collectives. Any rank may ask alone."""
    return Report(RECORDS)
