"""Where the ranks of a job meet."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist


def store() -> Any:
    return dist.distributed_c10d._get_default_store()


def key(*parts: object) -> str:
    """A key of this attempt alone, since torchrun's store outlives a restart of the ranks."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return "/".join(map(str, ["commsat", attempt, *parts]))
