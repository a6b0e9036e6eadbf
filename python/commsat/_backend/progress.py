"""Tells the other ranks how far this one has come, without a request to the store on each call.

A rank that recompiles must know whether its peers are late or have entered the call under the
current plan. Those that have will soon stall, waiting for it, and only then is their count posted.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import weakref

from commsat._store import store

_STALL_SECONDS = 0.25


class Progress:
    """The latest call of one function that this rank entered without a vote."""

    def __init__(self, key: str) -> None:
        self.call = 0
        self.has_stalled = False
        self._key, self._store = key, store()
        self._seen = self._posted = 0
        self._store.set(key, "0")
        _WATCHER.watch(self)

    def post_if_stalled(self) -> None:
        call = self.call
        if call == self._seen != self._posted:
            self.has_stalled, self._posted = True, call
            # The store goes away with the first rank when the job ends.
            with contextlib.suppress(RuntimeError):
                self._store.set(self._key, str(call))
        self._seen = call


class _Watcher:
    def __init__(self) -> None:
        self._watched: list[weakref.ref[Progress]] = []
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, progress: Progress) -> None:
        self._watched = [*(each for each in self._watched if each()), weakref.ref(progress)]
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="commsat", daemon=True)
            self._thread.start()
            # A thread that is inside PyTorch when the interpreter ends aborts the process.
            atexit.register(self._stop, self._thread)

    def _run(self) -> None:
        while not self._stopped.wait(_STALL_SECONDS):
            for each in self._watched:
                if progress := each():
                    progress.post_if_stalled()

    def _stop(self, thread: threading.Thread) -> None:
        self._stopped.set()
        thread.join(timeout=5)


_WATCHER = _Watcher()
