"""JSON values in commsat's cache on disk, which only the build that wrote them reads again."""

from __future__ import annotations

import functools
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

from commsat._native import CacheEntry


class Cached:
    def __init__(self, folder: str, key: object) -> None:
        """`key` must hold all that the value depends on, besides commsat itself."""
        self._entry = CacheEntry(folder, _hash(json.dumps([_build(), key]).encode()))

    def read(self) -> Any:
        """The value, or `None` if it is missing or damaged."""
        content = self._entry.read()
        return content and json.loads(zlib.decompress(content))

    def write(self, value: object) -> None:
        self._entry.write(zlib.compress(json.dumps(value).encode()))


@functools.cache
def _build() -> list[str]:
    """The version does not tell two builds of a checkout apart."""
    files = sorted(Path(__file__).parent.rglob("*"))
    return [_hash(file.read_bytes()) for file in files if file.suffix in (".py", ".so", ".pyd")]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
