"""Gathers one parameter and reduces its gradient, by functional collectives."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Placement
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from . import IS_COMPARED

_c10d = torch.ops._c10d_functional


class Group(NamedTuple):
    name: str
    size: int


@dataclass(frozen=True)
class ModelParallel:
    """How a parameter was distributed before it was sharded, as by tensor parallelism."""

    mesh: DeviceMesh
    groups: tuple[str, ...]
    """The names of the mesh's groups, which its `repr` leaves out."""
    placements: tuple[Placement, ...]
    data_axes: tuple[int, ...]
    """The axes of the mesh that are data parallel, and so are not reduced by DTensor."""
    gradient_placements: tuple[Placement, ...] | None
    """Given only if the module computes with the local tensor, as under `spmd_types`."""


@dataclass(frozen=True)
class Layout:
    """What the collectives of a parameter depend on. Identical blocks have equal layouts."""

    shape: tuple[int, ...]
    """The shape of the gathered tensor on this rank."""
    dim: int
    shards: Group | None
    replicas: Group | None
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    model_parallel: ModelParallel | None

    @property
    def ranks(self) -> int:
        return math.prod(group.size for group in (self.shards, self.replicas) if group)

    def compute_dtype(self, param: Tensor) -> torch.dtype:
        return self.param_dtype if self.param_dtype and param.is_floating_point() else param.dtype

    def wire_dtype(self, param: Tensor) -> torch.dtype:
        """The dtype in which gradients are reduced. PyTorch 2.15 changed the default."""
        follows_gradient = hasattr(FSDPParam, "unsharded_grad_dtype")
        default = _gradient_dtype(param) if follows_gradient else self.compute_dtype(param)
        return self.reduce_dtype or default


LAYOUTS: dict[str, Layout] = {}
"""A graph can name a layout only by a constant, and Dynamo guards a string by its value."""

COMPILED: set[str] = set()
"""The keys of the layouts that are gathered in some compiled graph."""


def key_of(layout: Layout) -> str:
    key = sys.intern(repr(layout))
    LAYOUTS[key] = layout
    return key


@torch.compiler.allow_in_graph
def gather(
    param: DTensor, key: str, reshard: bool, divisor: float | None, accumulator: Tensor | None
) -> Tensor:
    """The whole parameter. Its gradient is reduced, or goes to `accumulator` if there is one.

    With `reshard`, a compiled backward graph gathers it again instead of saving it.
    """
    policy = CheckpointPolicy.MUST_RECOMPUTE if reshard else CheckpointPolicy.MUST_SAVE
    if get_proxy_mode():
        COMPILED.add(key)
    with _tagged(policy):
        source = param if accumulator is None else param.detach()
        return _Gather.apply(source, accumulator, LAYOUTS[key], divisor)


@torch.compiler.allow_in_graph
def settle() -> None:
    """Keeps the partitioner from recomputing what has been computed from gathered weights so far.

    It would choose by the sizes of this rank's batch, and so ranks could gather different weights
    in the backward pass. commsat's backend compares the ranks' graphs, and needs no such ban.
    """
    mode = get_proxy_mode()
    if mode is None or IS_COMPARED.get():
        return
    weights: set[Node] = set()
    for node in mode.tracer.graph.nodes:
        operands = node.all_input_nodes
        if node.meta.get("ac_graph_id") == sys.maxsize or (operands and weights >= set(operands)):
            weights.add(node)
        elif not weights.isdisjoint(operands):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


@contextmanager
def _tagged(policy: CheckpointPolicy) -> Iterator[None]:
    """Tells AOTAutograd's partitioner what to do with the nodes that are traced meanwhile."""
    mode = get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        # The partitioner saves whatever a checkpointed region hands to one with a higher number.
        node.meta.update(recompute=policy, ac_graph_id=sys.maxsize)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, param: DTensor, accumulator: Tensor | None, layout: Layout, divisor: float | None
    ) -> Tensor:
        ctx.param, ctx.layout, ctx.divisor = param, layout, divisor
        ctx.wire_dtype = layout.wire_dtype(param) if accumulator is None else accumulator.dtype
        ctx.is_deferred = accumulator is not None
        whole = _gathered(param.to_local().to(layout.compute_dtype(param)), layout)
        parallel = layout.model_parallel
        if parallel is None or parallel.gradient_placements:
            return whole
        return _distributed(whole, parallel.mesh, parallel.placements, like=param)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        local = _local(gradient.to(ctx.wire_dtype), ctx.layout.model_parallel)
        if ctx.is_deferred:
            return None, local, None, None
        return reduce(local, ctx.param, ctx.layout, ctx.divisor), None, None, None


def _gathered(shard: Tensor, layout: Layout) -> Tensor:
    dim, group = layout.dim, layout.shards
    if group is None:
        return shard.view_as(shard)
    padded = _padded(shard, dim, math.ceil(layout.shape[dim] / group.size))
    whole = _c10d.wait_tensor(_c10d.all_gather_into_tensor(padded, group.size, group.name))
    if dim != 0:
        whole = torch.cat(whole.chunk(group.size), dim)
    return _trimmed(whole, dim, layout.shape[dim])


def _local(gradient: Tensor, parallel: ModelParallel | None) -> Tensor:
    """This rank's part of a gradient, once it is summed over the model-parallel axes."""
    if parallel is None:
        return gradient
    if parallel.gradient_placements:
        gradient = DTensor.from_local(gradient, parallel.mesh, parallel.gradient_placements)
    wanted = [
        gradient.placements[axis] if axis in parallel.data_axes else placement
        for axis, placement in enumerate(parallel.placements)
    ]
    return gradient.redistribute(placements=wanted).to_local()


def reduce(gradient: Tensor, param: DTensor, layout: Layout, divisor: float | None) -> DTensor:
    """The gradient of the sharded `param`, from each rank's gradient of the gathered one."""
    divisor = layout.ranks if divisor is None else divisor
    if gradient.dtype == torch.float16:
        # Dividing partly before the sum and partly after it keeps both within the dtype's range.
        early = 2 ** (layout.ranks.bit_length() // 2)
        gradient, divisor = gradient / early, divisor / early
    dim = layout.dim
    if group := layout.shards:
        gradient = _padded(gradient, dim, math.ceil(layout.shape[dim] / group.size) * group.size)
        if dim != 0:
            gradient = torch.cat(gradient.chunk(group.size, dim))
        launched = _c10d.reduce_scatter_tensor(gradient, "sum", group.size, group.name)
        gradient = _c10d.wait_tensor(launched)
    if group := layout.replicas:
        gradient = _c10d.wait_tensor(_c10d.all_reduce(gradient.contiguous(), "sum", group.name))
    gradient = _trimmed(gradient, dim, param.to_local().size(dim)).to(_gradient_dtype(param))
    if divisor != 1:
        gradient = gradient / divisor
    return _distributed(gradient.contiguous(), param.device_mesh, param.placements, like=param)


def _gradient_dtype(param: Tensor) -> torch.dtype:
    return (param.grad_dtype if param.is_leaf else None) or param.dtype


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    missing = size - x.size(dim)
    if missing == 0:
        return x.contiguous()
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [0, missing]).contiguous()


def _trimmed(x: Tensor, dim: int, size: int) -> Tensor:
    return x if x.size(dim) == size else x.narrow(dim, 0, size).contiguous()


def _distributed(
    local: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], like: Tensor
) -> DTensor:
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())
