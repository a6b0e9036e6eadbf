"""What the nodes of a post-grad graph are, and which of them a plan may replace."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch.distributed import ProcessGroup
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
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

CUSTOM_WRITES = (
    "auto_functionalized",
    "auto_functionalized_v2",
    "triton_kernel_wrapper_functional",
)
"""The higher-order operators that write copies of their operands, or the operands if they can."""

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
_LEFT_TO_INDUCTOR = re.compile(
    "as_strided|resize|inductor_|attention|_assert|sym_|_make_token|lift_fresh"
)
# The plan's Python for other operators may ask of a size what only the data can tell.
_ON_SIZES_FROM_DATA = {"addmm", "bmm", "convert_element_type", "mm", "permute", "sum", "view"}
_COPIES = {"cat", "clone", "convert_element_type"}
_CONSTANTS = bool | int | float | str | torch.device | torch.layout | torch.memory_format | None


def name_of(node: Node) -> str:
    """The operator's name, such as `mm`; empty if the node calls no operator."""
    return str(node.target._opname) if isinstance(node.target, OpOverload) else ""


def namespace_of(node: Node) -> str:
    return str(node.target.namespace) if isinstance(node.target, OpOverload) else ""


def is_builtin(node: Node) -> bool:
    return namespace_of(node) in ("aten", "prims")


def is_wait(node: Node) -> bool:
    return name_of(node).startswith("wait_tensor")


def is_collective(node: Node) -> bool:
    communicates = "c10d" in namespace_of(node) or name_of(node) == "shard_dim_alltoall"
    communicates |= (namespace_of(node), name_of(node)) == ("commsat", "collective")
    return communicates and not is_wait(node)


def is_equalizing(node: Node) -> bool:
    """Whether the node is a collective that gives all ranks of its group the same value."""
    is_named = is_collective(node) and isinstance(group_of(node), str)
    return is_named and name_of(node).startswith(("all_reduce", "all_gather", "broadcast"))


def is_item(node: Node) -> bool:
    """Whether the node picks one of several results."""
    return bool(node.target is operator.getitem)


def picks_of(node: Node) -> Iterator[Node]:
    """The nodes that pick its results, and the parts of those."""
    for user in filter(is_item, node.users):
        yield user
        yield from picks_of(user)


def is_size_of_tensor(node: Node) -> bool:
    """Whether the node gives a size, a stride or the offset of its operand."""
    return name_of(node).startswith("sym_") and type(node.meta.get("val")) in (int, SymInt)


def is_view(node: Node) -> bool:
    if is_item(node):
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return bool(name_of(node)) and (node.target.is_view or name_of(node) == "_unsafe_view")


def read_by_strides(node: Node) -> list[Node]:
    """The operands of whose memory the node may reach any part, by an offset and strides."""
    if any(name.endswith("_storage_offset") for name in node.kwargs):
        return list(node.kwargs.get("_all_bases", ()))
    return [node.args[0]] if name_of(node).startswith(("as_strided", "resize")) else []


def base_of(node: Node) -> Node:
    """The node whose memory a view shares."""
    while is_view(node):
        node = node.args[0]
    return node


def tensors_of(node: Node) -> list[Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]


def value_of(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def symbols_in(value: Any) -> set[sympy.Symbol]:
    """The symbols in the integers and the shapes that `value` holds."""
    sizes = (n for x in tree_leaves(value) for n in (x.shape if isinstance(x, Tensor) else [x]))
    return {symbol for n in sizes if isinstance(n, SymInt) for symbol in n.node.expr.free_symbols}


def storage(x: Tensor) -> StorageWeakRef | None:
    """Equal for tensors that share memory. A sparse tensor has none."""
    return StorageWeakRef(x.untyped_storage()) if x.layout == torch.strided else None


def type_of(node: Node) -> tuple[object, ...]:
    """A tensor's dtype and its sizes as text, which compare without a guard on any symbol."""
    value = node.meta.get("val")
    return (value.dtype, *map(str, value.shape)) if isinstance(value, Tensor) else (type(value),)


def awaited(node: Node) -> Node:
    """The wait for the node if it has one, and otherwise the node."""
    return next((user for user in node.users if name_of(user) == "wait_tensor"), node)


def argument(node: Node, name: str) -> Any:
    """What the node passes to its operator's parameter of this name, if anything."""
    names = [parameter.name for parameter in node.target._schema.arguments]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)


def arguments(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Its `args` and `kwargs`, in which a collective that can be planned has its group's name."""
    args = (*node.args[:-1], group_of(node)) if is_collective(node) else node.args
    return args, node.kwargs


def attribute(node: Node) -> Any:
    """What a `get_attr` node fetches."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


def as_group(value: Any) -> ProcessGroup | None:
    """The process group that a real or a traced value is, if it is one."""
    value = getattr(value, "real_obj", value)
    return value if isinstance(value, ProcessGroup) else None


def group_of(node: Node) -> Any:
    """The name of a collective's group, if the node takes one by name or as an object."""
    given = argument(node, "group_name")
    if isinstance(given, Node):
        given = attribute(given) if given.op == "get_attr" else given.meta.get("val")
    group = as_group(given)
    return given if group is None else group.group_name


def process_group(node: Node) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(group_of(node))


def has_no_effect(node: Node) -> bool:
    """Whether the node may run ahead of collectives that it does not depend on."""
    if is_builtin(node):
        return not node.target._schema.is_mutable
    is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat)
    return (
        node.op in ("placeholder", "get_attr") or is_item(node) or (is_size and not name_of(node))
    )


def can_plan(node: Node, device: torch.device) -> bool:
    """Whether a graph of commsat says all there is to say of the node."""
    # Inductor drops this check too.
    if name_of(node) == "_assert_tensor_metadata":
        return True
    if _attends_to_gathered_keys(node):
        # A kernel's unused results, such as its random state, may have any type.
        used = (*node.all_input_nodes, *picks_of(node))
        return all(_is_plain_tensor(value_of(x), device) for x in used)
    known = _is_planned_collective(node) if is_collective(node) else _is_planned_operator(node)
    return known and is_plain(node, device)


def is_plain(node: Node, device: torch.device) -> bool:
    """Whether a dump can spell the node's arguments and results."""
    if node.meta.get("unbacked_bindings") or not tensors_of(node):
        return False

    def has_spelling(value: object) -> bool:
        if isinstance(value, Tensor):
            return _is_plain_tensor(value, device)
        return isinstance(value, _CONSTANTS | SymInt | OpOverload) or value in tuple(DTYPES)

    values = [
        x.meta.get("val", x) if isinstance(x, Node) else x for x in tree_leaves(arguments(node))
    ]
    return all(map(has_spelling, values + tensors_of(node)))


def _is_plain_tensor(x: object, device: torch.device) -> bool:
    if not isinstance(x, Tensor):
        return False
    return bool(x.device == device and x.dtype in DTYPES and x.layout == torch.strided)


def _is_planned_collective(node: Node) -> bool:
    if name_of(node) not in _PLANNED_COLLECTIVES or not isinstance(group_of(node), str):
        return False
    results = list(picks_of(node)) or [node]
    is_awaited = all({name_of(user) for user in x.users} == {"wait_tensor"} for x in results)
    ends_with_group = node.args[-1] is argument(node, "group_name")
    return ends_with_group and (is_awaited or name_of(node) == "shard_dim_alltoall")


def _attends_to_gathered_keys(node: Node) -> bool:
    """Other attention has nothing to gain from a plan, or keeps its keys for a backward pass."""
    name = name_of(node)
    if not name.startswith("_scaled_dot_product_") or name.endswith("_backward"):
        return False
    if argument(node, "dropout_p") or any(x.args[1] != 0 for x in picks_of(node)):
        return False
    keys = node.args[1]
    while is_view(keys) or is_item(keys) or is_wait(keys) or name_of(keys) in _COPIES:
        keys = keys.all_input_nodes[0]
    is_static = not any(symbols_in(value_of(x)) for x in node.all_input_nodes)
    return is_static and name_of(keys).startswith("all_gather") and "fused" not in name


def _reaches_custom_code(node: Node) -> bool:
    users = (user for user in node.users if user.op != "output")
    return any(_reaches_custom_code(x) if is_view(x) else not is_builtin(x) for x in users)


def _is_planned_operator(node: Node) -> bool:
    name = name_of(node)
    if not is_builtin(node) or not has_no_effect(node) or _LEFT_TO_INDUCTOR.search(name):
        return False
    # A plan would fill the memory that a custom kernel is about to write.
    if name.startswith("empty") and _reaches_custom_code(node):
        return False
    if any(pick.users and not tensors_of(pick) for pick in picks_of(node)):
        return False
    if name not in _ON_SIZES_FROM_DATA and torch.Tag.pointwise not in node.target.tags:
        values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        if any(map(free_unbacked_symbols, symbols_in(values))):
            return False
    return torch.Tag.nondeterministic_seeded not in node.target.tags
