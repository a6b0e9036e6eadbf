"""Gradient accumulation without communication, for `set_requires_gradient_sync(False)`.

A compiled backward graph cannot decide whether to reduce, so such microbatches run a graph that
never does. Their sum is reduced at the end of the first backward pass that synchronizes again.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .collectives import reduce
from .weight import Weight

_WAITING: set[Weight] = set()
"""The weights with gradients to reduce."""


def defer(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.fsdp_param.sharded_param.requires_grad:
            weight.is_deferred = True
            if weight.accumulator is None:
                weight.accumulator = _accumulator(weight)


def resume(weights: Iterable[Weight]) -> None:
    """Puts the reductions back into the graph, except where gradients are still waiting."""
    for weight in weights:
        weight.is_deferred = weight in _WAITING


def discard(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight in _WAITING:
            _take(weight)


def reduce_waiting() -> None:
    """Reduces the accumulated gradients of all modules that synchronize."""
    ready = (weight for weight in _WAITING if weight.group.reduce_grads)
    for weight in sorted(ready, key=lambda weight: weight.number):
        param, divisor = weight.fsdp_param.sharded_param, weight.group.gradient_divide_factor
        with torch.no_grad():
            gradient = reduce(_take(weight), param, weight.layout, divisor)
        param.backward(gradient)


def _take(weight: Weight) -> Tensor:
    _WAITING.remove(weight)
    gradient, weight.accumulator.grad = weight.accumulator.grad, None
    weight.is_deferred = not weight.group.reduce_grads
    return gradient


def _accumulator(weight: Weight) -> Tensor:
    """A leaf with the shape of the gathered weight and the memory of one element."""

    def note(leaf: Tensor) -> None:
        if leaf.grad is not None:
            _WAITING.add(weight)
            if weight.group.reduce_grads:
                torch.autograd.Variable._execution_engine.queue_callback(reduce_waiting)

    dtype = weight.layout.wire_dtype(weight.fsdp_param.sharded_param)
    leaf = torch.zeros((), dtype=dtype, device=weight.group.device).expand(weight.layout.shape)
    torch._dynamo.mark_static(leaf)
    leaf.requires_grad_().register_post_accumulate_grad_hook(note)
    return leaf
