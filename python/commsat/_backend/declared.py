"""The calls of declared operators, in the user's graph and in a traced plan."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot
from torch.overrides import TorchFunctionMode

from commsat._declared import Declaration, Declarations
from commsat._native import Error

from . import nodes

_GROUPS = "commsat_groups"
_COMMUNICATES = "commsat_communicates"


def _is_wrapper(node: Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("auto_functionalized")


def declaration_of(node: Node, declarations: Declarations) -> Declaration | None:
    operator = node.args[0] if _is_wrapper(node) else node.target
    return declarations.get(str(operator)) if isinstance(operator, OpOverload) else None


def can_plan(node: Node, device: torch.device, declarations: Declarations) -> bool:
    """Whether rules may look at the node. One that knows its ranks stays on the user's group."""
    found = declaration_of(node, declarations)
    if not found or found.knows_ranks or found.purity not in ("pure", "nondeterministic"):
        return False
    if not _is_wrapper(node):
        is_functional = not (node.target._schema.is_mutable or nodes.is_view(node))
        return is_functional and nodes.is_plain(node, device)
    # A graph cannot say that a call writes a part of a tensor, or one tensor twice.
    bases = [x for name, x in node.kwargs.items() if name.endswith("_base_index") and x is not None]
    writes_view = any(name.endswith(("_storage_offset", "_slice_dim")) for name in node.kwargs)
    return len(set(bases)) == len(bases) and not writes_view and nodes.is_plain(node, device)


def functionalized(declarations: Declarations) -> contextlib.AbstractContextManager[Any]:
    """A context to trace a plan in, since Inductor takes only graphs that write nothing."""
    writers = {target: x for target, x in declarations.items() if x.of_kind("written")}
    return _Functionalized(writers) if writers else contextlib.nullcontext()


class _Functionalized(TorchFunctionMode):
    def __init__(self, writers: Declarations) -> None:
        super().__init__()
        self.writers = writers

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        found = self.writers.get(str(function)) if isinstance(function, OpOverload) else None
        if found is None:
            return function(*args, **(kwargs or {}))
        return _write(function, found, args, kwargs or {})


def _write(
    operator: OpOverload, declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The plan has copied the tensors that the call writes, so no view of them exists."""
    parameters, bases = operator._schema.arguments, list[torch.Tensor]()
    names = [x.name for x in parameters if x.is_write]
    if names != declaration.of_kind("written"):
        raise Error(f"`{operator}` writes {names}, which is not what its declaration says")
    given = {x.name: x.default_value for x in parameters if x.has_default_value()}
    given |= {**{x.name: value for x, value in zip(parameters, args, strict=False)}, **kwargs}
    for name in names:
        written = given.pop(name)
        given[f"_{name}_base_index"] = None if written is None else len(bases)
        bases += [] if written is None else [written]
    results = auto_functionalized_v2(operator, **given, _all_bases=bases)
    returned, tracer = results[: len(results) - len(bases)], get_proxy_mode().tracer
    for written, final in zip(bases, results[len(returned) :], strict=True):
        set_proxy_slot(written, tracer, get_proxy_slot(final, tracer))
    return returned[0] if len(returned) == 1 else returned


def mark(plan: Graph, kept: Container[Node], declarations: Declarations) -> list[Node]:
    """Lists the calls that the plan itself makes, and marks them for the functions below."""
    calls = []
    for node in plan.nodes:
        if node not in kept and (found := declaration_of(node, declarations)):
            groups = found.of_kind("group")
            places = groups if _is_wrapper(node) else map(list(found.parameters).index, groups)
            node.meta |= {_GROUPS: list(places), _COMMUNICATES: found.communicates}
            calls.append(node)
    return calls


def communicates(node: Node) -> bool:
    """Whether a node of a traced plan is a declared kernel with a collective in it."""
    return bool(node.meta.get(_COMMUNICATES))


def groups_of(node: Node) -> dict[int | str, str]:
    """The names of the groups that a node of a traced plan passes, by position or keyword."""
    places = node.meta.get(_GROUPS, ())
    given = {at: node.args[at] if isinstance(at, int) else node.kwargs[at] for at in places}
    return {at: name for at, name in given.items() if name is not None}


def rename_groups(node: Node, names: Mapping[str, str]) -> None:
    for at, name in groups_of(node).items():
        (node.update_arg if isinstance(at, int) else node.update_kwarg)(at, names[name])
