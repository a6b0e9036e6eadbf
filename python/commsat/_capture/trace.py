"""Traces a step once, on inputs that stand in for its arguments and for the tensors it reaches."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from commsat._native import Error

from .tensors import kind, like, local, storage


@dataclass(eq=False)
class Input:
    name: str
    """As the step's code would spell it."""
    tensor: Tensor
    is_argument: bool = False
    is_stored: bool = False


@dataclass(eq=False)
class StandIns(TorchFunctionMode):
    """Hands each operator the traced input in place of a tensor that the step closes over.

    The user's objects keep their own tensors, so that an optimizer still finds its state by them.
    """

    given: dict[Input, Tensor]
    used: set[Input] = field(default_factory=set)
    with_gradient: set[Input] = field(default_factory=set)
    """Those whose `.grad` was looked at."""
    data: dict[Input, Tensor] = field(default_factory=dict)
    """What was assigned to `.data`."""
    generators: list[torch.Generator] = field(default_factory=list)
    """Those that were given to operators."""

    def __post_init__(self) -> None:
        super().__init__()
        self._inputs = {id(x): each for each, x in self.given.items()}
        self._inputs |= {id(each.tensor): each for each in self.given if not each.is_argument}
        placed = (x for x in self.given if isinstance(x.tensor, DTensor) and not x.is_argument)
        self._shards = {id(each.tensor._local_tensor): each for each in placed}

    def input_of(self, x: Any) -> Input | None:
        return self._inputs.get(id(x))

    def value(self, x: Any) -> Any:
        each = self.input_of(x) or self._shards.get(id(x))
        if each is None:
            return x
        self.used.add(each)
        value = self.data.get(each, self.given[each])
        return value if id(x) in self._inputs else value._local_tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise Error(
                "the step calls `backward`, but a plan records no gradients; capture the work "
                'that follows it, or use `torch.compile(backend="commsat")`'
            )
        each = self.input_of(args[0]) if args else None
        if each and getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("grad", "_grad") and each.is_argument:
                raise Error(
                    f"the step uses `{each.name}.grad`, which is no part of its argument; pass the "
                    "gradient as an argument of its own, or close over the parameter"
                )
            if attribute in ("grad", "_grad"):
                self.with_gradient.add(each)
                return func(each.tensor, *args[1:])
            if attribute in ("requires_grad", "is_leaf") and func.__name__ == "__get__":
                return func(each.tensor)
            if attribute == "data":
                return self._assign(each, args[1]) if args[1:] else self.value(args[0]).detach()
        args, kwargs = pytree.tree_map_only(Tensor, self.value, (args, dict(kwargs or {})))
        self.generators += [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        if isinstance(kwargs.get("alpha", kwargs.get("value")), Tensor):
            return _with_tensor_factor(func, args, dict(kwargs))
        return func(*args, **kwargs)

    def _assign(self, each: Input, value: Tensor) -> None:
        if kind(value) != kind(each.tensor):
            raise Error(
                f"the step gives `{each.name}.data` another shape or dtype; keep the new tensor "
                "in a variable of its own"
            )
        self.data[each] = self.value(value).detach()


def _with_tensor_factor(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch reads a tensor that is given as `alpha` or `value` on the host, which no trace can.

    Optimizers pass their learning rate so. It is multiplied in, as widely as PyTorch computes.
    """
    name = getattr(func, "__name__", "")
    if name.rstrip("_") not in ("add", "sub", "addcmul", "addcdiv") or len(args) < 2:
        return func(*args, **kwargs)
    factor, (first, second, *rest) = kwargs.pop("alpha", kwargs.pop("value", None)), args
    dtype = functools.reduce(torch.promote_types, (torch.result_type(first, x) for x in args))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    second = second.to(wide) if isinstance(second, Tensor) else second
    result = func(first, second * factor, *rest, **kwargs)
    return result if name.endswith("_") or "out" in kwargs else result.to(dtype)


class _Root(torch.nn.Module):
    """A function of flat, plain tensors, as a module whose buffers are the stored ones."""

    def __init__(self, function: Callable[..., Any], tensors: Mapping[Input, Tensor]) -> None:
        super().__init__()
        names = dict(zip(tensors, _identifiers(tensors, {*dir(self), "self"}), strict=True))
        stored = {names[each]: each for each in tensors if each.is_stored}
        passed = {names[each]: each for each in tensors if not each.is_stored}
        for name, each in stored.items():
            self.register_buffer(name, tensors[each])

        def forward(*given: Tensor, **named: Tensor) -> Any:
            values = dict(zip(passed.values(), (*given, *named.values()), strict=True))
            values |= {each: getattr(self, name) for name, each in stored.items()}
            return function(*(values[each] for each in tensors))

        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in passed]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _identifiers(inputs: Iterable[Input], methods: set[str]) -> list[str]:
    """`grads_0` for `grads[0]`."""
    names: dict[str, None] = {}
    for each in inputs:
        name = "_".join(re.findall(r"\w+", each.name))
        name = name if name.isidentifier() and not keyword.iskeyword(name) else f"state_{name}"
        while name in names or (each.is_stored and name in methods):
            name += "_"
        names[name] = None
    return list(names)


@dataclass
class Traced:
    program: ExportedProgram
    nodes: dict[Input, Node]

    def calls(self) -> list[Node]:
        """The calls of operators, with those in subgraphs."""
        return [n for graph in self._graphs() for n in graph.nodes if n.op == "call_function"]

    def code(self) -> str:
        return "".join(graph.python_code("self").src for graph in self._graphs())

    def written(self, copies: int = 0) -> set[Input]:
        """The inputs whose memory the program may write, if not only in its last `copies`."""
        storages = self._written(copies)
        return {each for each, node in self.nodes.items() if storage(node.meta["val"]) in storages}

    def constants(self) -> list[tuple[Tensor, bool]]:
        """The tensors that are part of the program, each with whether it is written."""
        names, storages = (
            self.program.graph_signature.inputs_to_lifted_tensor_constants,
            self._written(),
        )
        return [
            (self.program.constants[names[node.name]], storage(node.meta["val"]) in storages)
            for node in self.program.graph.find_nodes(op="placeholder")
            if node.name in names
        ]

    def _written(self, copies: int = 0) -> set[int]:
        last = self.program.graph.find_nodes(
            op="call_function", target=torch.ops.aten.copy_.default
        )
        skipped, storages = set(last[max(0, len(last) - copies) :]), set()
        for node in self.calls():
            # `torch.tensor` ends in a `detach_`, which counts as a write but changes no element.
            is_skipped = node in skipped or node.target is torch.ops.aten.detach_.default
            schema = None if is_skipped else getattr(node.target, "_schema", None)
            for position, argument in enumerate(schema.arguments if schema else ()):
                if argument.is_write or _is_updated_statistic(node, argument.name):
                    value = node.kwargs.get(argument.name, node.args[position : position + 1])
                    operands = pytree.tree_leaves(map_arg(value, lambda x: x.meta["val"]))
                    storages |= {storage(x) for x in operands if isinstance(x, Tensor)}
        return storages

    def _graphs(self) -> list[Graph]:
        return [x.graph for x in self.program.graph_module.modules() if isinstance(x, GraphModule)]


def _is_updated_statistic(call: Node, parameter: str) -> bool:
    """The schemas of batch and instance norms do not say what they write while training."""
    return parameter in ("running_mean", "running_var") and call.args[5:6] == (True,)


def trace(run: Callable[[StandIns], Sequence[Any]], inputs: Sequence[Input]) -> Traced:
    """Export refuses DTensors and does not record the casts of autocast, so these are lowered."""
    is_autocast = torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("cpu")
    with torch.no_grad():
        if not is_autocast and not any(isinstance(each.tensor, DTensor) for each in inputs):
            traced = _export(run, inputs, is_lowered=False)
            if not any("autocast" in str(node.target) for node in traced.calls()):
                return traced
        return _export(run, inputs, is_lowered=True)


def _export(
    run: Callable[[StandIns], Sequence[Any]], inputs: Sequence[Input], is_lowered: bool
) -> Traced:
    def flat(*tensors: Tensor) -> tuple[Any, ...]:
        pairs = zip(inputs, tensors, strict=True)
        return tuple(run(StandIns({each: like(each.tensor, x) for each, x in pairs})))

    # Export would make one input of a tensor that is passed twice.
    tensors = {each: local(each.tensor).detach() for each in inputs}
    function: Callable[..., Any] = flat
    if is_lowered:
        function = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(
            *tensors.values()
        )
    stored = [each for each in inputs if each.is_stored]
    passed = [each for each in inputs if not each.is_stored]
    with torch._C._DisableAutocast():
        program = torch.export.export(_Root(function, tensors), tuple(tensors[x] for x in passed))
    program.example_inputs = None
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    names = [*program.graph_signature.inputs_to_buffers, *program.graph_signature.user_inputs]
    return Traced(program, {x: nodes[name] for x, name in zip(stored + passed, names, strict=True)})
