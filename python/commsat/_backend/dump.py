"""Writes a partition as an FX dump whose text depends on nothing outside the partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch.fx import Node

from . import nodes
from .calls import Call
from .partitions import Partition
from .sizes import Sizes

# Only kept calls use a tensor of a dtype that graphs lack, so only its bytes matter.
_STAND_INS = {1: "u8", 2: "i16", 4: "i32"}
_INTEGER = ': "i64[]"'
_SIZE = "torch.ops.commsat_backend.size()"


@dataclass
class Dump:
    text: str = ""
    inputs: dict[str, Node] = field(default_factory=dict)
    """The tensors that it takes."""
    sizes: dict[str, sympy.Expr] = field(default_factory=dict)
    """The integers that it takes."""
    members: dict[str, Node] = field(default_factory=dict)
    calls: dict[int, list[Call]] = field(default_factory=dict)
    """The kept calls by their numbers. Calls share one if they do the same to equal operands."""


def write(
    partition: Partition, known: Mapping[Node, str], group_name: Callable[[Node], str]
) -> Dump:
    """`known` has the names of the values that are the same variable on every rank."""
    return _Writer(partition, known, group_name).write()


class _Writer:
    def __init__(
        self, partition: Partition, known: Mapping[Node, str], group_name: Callable[[Node], str]
    ) -> None:
        self.partition, self.known, self.group_name = partition, known, group_name
        self.sizes = Sizes(partition)
        self.dump = Dump(sizes=self.sizes.inputs)
        self.names: dict[Node, str] = {}
        self.counts = Counter[str]()
        self.numbers: dict[str, int] = {}
        self.lines: list[str] = []

    def write(self) -> Dump:
        partition, dump = self.partition, self.dump
        skipped = {*partition.host, *(x for call in partition.calls.values() for x in call.picks)}
        for node in partition.members:
            if call := partition.calls.get(node):
                self._write_call(call)
            elif node not in skipped and nodes.tensors_of(node):
                self._write_node(node)
        self.lines.append(f"return {self._spell(partition.outputs)}")
        tensors = [f"{name}{self._annotation(node)}" for name, node in dump.inputs.items()]
        sizes = [f'{name}: "Sym({name})"' for name in dump.sizes]
        head = f"def forward({', '.join(['self', *sizes, *tensors])}):"
        dump.text = "\n    ".join([head, *self.lines]) + "\n"
        return dump

    def _write_node(self, node: Node) -> None:
        args = list(nodes.arguments(node)[0])
        if nodes.is_collective(node):
            args[-1] = self.group_name(node)
        splits = self.sizes.splits.get(node)
        arguments = [self._spell(x) for x in ([args[0], None, None, *args[3:]] if splits else args)]
        if splits:
            arguments[1:3] = (f"[{', '.join(side)}]" for side in splits)
        arguments += [f"{name} = {self._spell(value)}" for name, value in node.kwargs.items()]
        if nodes.is_item(node):
            self._define(node, f"{arguments[0]}[{arguments[1]}]")
        else:
            namespace = "" if isinstance(node.target, OpOverload) else "higher_order."
            self._define(node, f"torch.ops.{namespace}{node.target}({', '.join(arguments)})")

    def _write_call(self, call: Call) -> None:
        node = call.node
        number = self.numbers.setdefault(call.description(), len(self.numbers) + 1)
        self.dump.calls.setdefault(number, []).append(call)
        arguments = [call.target, call.purity.name.lower(), number, *call.operands]
        spelled = ", ".join(map(self._spell, arguments))
        # This halves the price of attention.
        if nodes.name_of(node) and nodes.argument(node, "is_causal") is True:
            spelled += ", is_causal = True"
        # This says which split size of an exchange the host reads.
        if nodes.name_of(node) == "select" and type(node.args[2]) is int:
            spelled += f", {node.args[2]}"
        value = f"torch.ops.commsat_backend.kept({spelled})"
        if node not in call.results:
            whole = self._define(node, value, "")
        for index, result in enumerate(call.results):
            value = value if result is node else f"{whole}[{index}]"
            if nodes.tensors_of(result):
                self._define(result, value)
                continue
            read = f"torch.ops.aten._local_scalar_dense({self._define(result, value, _INTEGER)})"
            self.lines.append(f"{self._fresh('item')}{self._annotation(result)} = {read}")

    def _define(self, node: Node, value: str, annotation: str | None = None) -> str:
        stem = nodes.name_of(node).strip("_") or getattr(node.target, "__name__", "call")
        self.names[node] = name = self._fresh(stem)
        self.dump.members[name] = node
        annotation = self._annotation(node) if annotation is None else annotation
        self.lines.append(f"{name}{annotation} = {value}")
        return name

    def _fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        # A plan names new values like `add_1`, and must not come upon one of these names.
        return f"{stem}_n{self.counts[stem]}"

    def _spell(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._spell, argument))}]"
        if isinstance(argument, Node) and nodes.tensors_of(argument):
            if argument not in self.names:
                self.names[argument] = self.known.get(argument) or self._fresh("value")
                self.dump.inputs[self.names[argument]] = argument
            return self.names[argument]
        if isinstance(argument, OpOverload):
            return f"torch.ops.{argument}"
        value = nodes.value_of(argument)
        if isinstance(value, SymInt):
            name = self._fresh("number")
            self.lines.append(f"{name}{self._annotation(argument)} = {_SIZE}")
            return name
        return repr(torch.device(value.type) if isinstance(value, torch.device) else value)

    def _annotation(self, node: Node) -> str:
        value = node.meta.get("val")
        if isinstance(value, Tensor):
            dtype = nodes.DTYPES.get(value.dtype) or _STAND_INS.get(value.dtype.itemsize, "i64")
            return f': "{dtype}[{", ".join(map(self.sizes.spell, value.shape))}]"'
        return f': "Sym({self.sizes.spell(value)})"' if isinstance(value, SymInt) else ""
