"""What the nodes of a post-grad graph are, and which of them a plan may replace."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

DTYPES = {
    torch.bool: "b8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
}

_PLANNED_COLLECTIVES = {
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all_single",
    "broadcast",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "shard_dim_alltoall",
}
# These depend on strides or on Inductor, or would come back from a plan as a slower decomposition.
_LEFT_TO_INDUCTOR = ("as_strided", "inductor_", "attention_for_cpu", "_assert", "sym_")
_CONSTANTS = bool | int | float | str | torch.device | torch.layout | torch.memory_format | None


def name_of(node: Node) -> str:
    """The operator's name, such as `mm`; empty if the node calls no operator."""
    return str(node.target._opname) if isinstance(node.target, OpOverload) else ""


def _namespace(node: Node) -> str:
    return str(node.target.namespace) if isinstance(node.target, OpOverload) else ""


def is_wait(node: Node) -> bool:
    return name_of(node).startswith("wait_tensor")


def is_collective(node: Node) -> bool:
    communicates = "c10d" in _namespace(node) or name_of(node) == "shard_dim_alltoall"
    return communicates and not is_wait(node)


def is_equalizing(node: Node) -> bool:
    """Whether the node is a collective that gives all ranks of its group the same value."""
    is_named = is_collective(node) and isinstance(group_of(node), str)
    return is_named and name_of(node).startswith(("all_reduce", "all_gather", "broadcast"))


def is_item(node: Node) -> bool:
    """Whether the node picks one of several results."""
    return bool(node.target is operator.getitem)


def is_view(node: Node) -> bool:
    if is_item(node):
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return bool(name_of(node)) and (node.target.is_view or name_of(node) == "_unsafe_view")


def base_of(node: Node) -> Node:
    """The node whose memory a view shares."""
    while is_view(node):
        node = node.args[0]
    return node


def tensors_of(node: Node) -> list[Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]


def type_of(node: Node) -> tuple[object, ...]:
    """A tensor's dtype and its sizes as text, which compare without a guard on any symbol."""
    value = node.meta.get("val")
    return (value.dtype, *map(str, value.shape)) if isinstance(value, Tensor) else (type(value),)


def awaited(node: Node) -> Node:
    """The wait for the node if it has one, and otherwise the node."""
    return next((user for user in node.users if name_of(user) == "wait_tensor"), node)


def group_of(node: Node) -> Any:
    """A collective's argument that names its group, if it has one."""
    names = [argument.name for argument in node.target._schema.arguments]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("group_name")


def process_group(node: Node) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(group_of(node))


def has_no_effect(node: Node) -> bool:
    """Whether the node may run ahead of collectives that it does not depend on."""
    if _namespace(node) in ("aten", "prims"):
        return not node.target._schema.is_mutable
    is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat)
    return (
        node.op in ("placeholder", "get_attr") or is_item(node) or (is_size and not name_of(node))
    )


def can_plan(node: Node, device: torch.device) -> bool:
    """Whether a graph of commsat says all there is to say of the node."""
    if is_collective(node):
        known = name_of(node) in _PLANNED_COLLECTIVES and isinstance(node.args[-1], str)
    else:
        known = _namespace(node) in ("aten", "prims") and has_no_effect(node)
        known = known and torch.Tag.nondeterministic_seeded not in node.target.tags
        known = known and not any(word in name_of(node) for word in _LEFT_TO_INDUCTOR)
    if not known or node.meta.get("unbacked_bindings") or not tensors_of(node):
        return False

    def is_plain(value: object) -> bool:
        if isinstance(value, Tensor):
            return (
                value.device == device and value.dtype in DTYPES and value.layout == torch.strided
            )
        return isinstance(value, _CONSTANTS | torch.SymInt) or value in tuple(DTYPES)

    arguments = tree_leaves((node.args, node.kwargs))
    values = [x.meta.get("val", x) if isinstance(x, Node) else x for x in arguments]
    return all(map(is_plain, values + tensors_of(node)))
