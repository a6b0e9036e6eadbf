"""Tests the declaration of an operator against the operator itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from commsat._options import StrPath


def check_operator(
    operator: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    rules: StrPath | Sequence[StrPath],
    tolerance: float | None = None,
) -> list[str]:
    """Runs `operator(*args, **kwargs)`, and raises `Error` if `rules` say anything false of it.

    `operator` is one under `torch.ops`, a `custom_op`, or its name. The arguments are copied, and
    stay as they are. If the declaration names a group, call this on every rank of the job.

    `tolerance` is the relative error that a result may have. By default it follows the dtype.

    Returns what has been confirmed, in words.
    """
    from .check import check

    return check(operator, args, kwargs or {}, rules, tolerance)
