"""Sees the attributes that a step reads without naming them, as `vars` and `asdict` do."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from .places import Reach


class AttributeReads(contextlib.ExitStack):
    """While this is entered, `reach` follows each attribute just before the step gets it."""

    def __init__(self, reach: Reach) -> None:
        super().__init__()
        self._reach, self._thread = reach, threading.get_ident()
        self._classes: set[type] = set()
        self._is_busy = False

    def __enter__(self) -> AttributeReads:
        self._watch_new_classes()
        return self

    def _watch_new_classes(self) -> None:
        for kind in self._reach.partly_followed - self._classes:
            self._classes.add(kind)
            # A class that is written in C cannot be changed.
            with contextlib.suppress(TypeError):
                self._watch(kind)

    def _watch(self, kind: Any) -> None:
        original, own = kind.__getattribute__, vars(kind).get("__getattribute__")

        def read(holder: Any, name: str) -> Any:
            if not self._is_busy and threading.get_ident() == self._thread:
                self._see(holder, name, sys._getframe(1).f_globals.get("__name__", ""))
            return original(holder, name)

        type.__setattr__(kind, "__getattribute__", read)
        if own is None:
            self.callback(type.__delattr__, kind, "__getattribute__")
        else:
            self.callback(type.__setattr__, kind, "__getattribute__", own)

    def _see(self, holder: Any, name: str, reader: str) -> None:
        # A module looks into its `__dict__` for each parameter. A watched subclass has reported.
        if reader == __name__ or (reader.startswith("torch.") and name.startswith("_")):
            return
        self._is_busy = True
        try:
            self._reach.follow_read(holder, name)
            self._watch_new_classes()
        finally:
            self._is_busy = False
