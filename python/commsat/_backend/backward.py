"""Makes a backward graph that is compiled early behave like one that is compiled at its first call.

PyTorch waits for that call to learn whether the autograd graph is retained. commsat cannot wait,
since the ranks agree on the backward graph when they agree on the forward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch._prims_common import clone_preserve_strides

Boxed = Callable[[list[Any]], Any]


def compile_early(compile_backward: Callable[[], Boxed]) -> Boxed:
    try:
        compiled = compile_backward()
    except RestartAnalysis:
        raise
    except Exception as error:
        # The job may never ask for gradients.
        return raising(error)
    # Inductor overwrites these saved tensors. While PyTorch knows of any, it refuses to retain.
    listed = TracingContext.get().fw_metadata.bw_donated_idxs
    if not listed:
        return compiled
    donated = listed.copy()
    listed.clear()

    def run(values: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for index in donated:
                values[index] = clone_preserve_strides(values[index])
        return compiled(values)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def raising(error: Exception) -> Callable[..., Any]:
    def run(*_: Any) -> Any:
        raise error

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
