"""Puts a partition's kept calls, and its work on the host, into the plan that is being traced.

They are copied and not run, so they keep their metadata and the symbols that they yield.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy
from torch import SymInt, Tensor
from torch.fx import Node, Proxy, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode, track_tensor_tree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from commsat._native import Error

from . import calls, layout, nodes, provenance
from .calls import Call
from .dump import Dump
from .partitions import Partition
from .sizes import formula_of

_HOST_READS = ("_local_scalar_dense", "select", "device_put")


class Replay:
    def __init__(self, partition: Partition, dump: Dump, values: Sequence[Any]) -> None:
        """`values` are the traced inputs of the partition."""
        self.partition, self.dump, self.tracer = partition, dump, get_proxy_mode().tracer
        self.inputs = dict(zip(partition.inputs, values, strict=True))
        placeholders = self.tracer.graph.find_nodes(op="placeholder")
        self.copies: dict[Node, Any] = dict(zip(partition.inputs, placeholders, strict=True))
        """For an input, a kept node or one on the host, its node in the plan or its number."""
        self.handed: dict[Node, Node] = {}
        """For an operand of a kept call, the node of the plan with its value."""
        self.made: dict[Node, Call] = {}
        self._names = {node: name for name, node in dump.members.items()}
        self._held = {nodes.storage(x) for x in values if isinstance(x, Tensor)}
        self._sizes: dict[sympy.Expr, SymInt] = {}
        self._pending = list(partition.host)
        self._learn(values)

    def knows(self, formula: sympy.Expr) -> bool:
        return formula in self._sizes or formula.free_symbols <= self._sizes.keys()

    def size(self, formula: sympy.Expr) -> Any:
        if formula.is_number:
            return int(formula)
        if formula in self._sizes:
            return self._sizes[formula]
        if not self.knows(formula):
            raise Error(f"no value that the plan has gives the size `{formula}`")
        return sympy_interp(PythonReferenceAnalysis, self._sizes, formula)

    def constant(self, node: Node) -> Any:
        """The value of a node that is no tensor."""
        value = node.meta.get("val")
        return self.size(value.node.expr) if isinstance(value, SymInt) else value

    def kept(self, number: int, name: str, operands: Sequence[Tensor]) -> Any:
        """Makes a call for the plan's Python, whose names may be those of another rank's graph."""
        alike = [call for call in self.dump.calls.get(number, ()) if call.node not in self.made]
        named = [call for call in alike if call.node is self.dump.members.get(name)]
        if not alike or len(alike[0].operands) != len(operands):
            raise Error(f"the ranks differ in their call `{name}`")
        call = (named or alike)[0]
        results = self.call(call, operands)
        return results[0] if call.results == [call.node] else results

    def call(self, call: Call, operands: Sequence[Tensor]) -> list[Any]:
        """Returns the values of the call's results."""
        self.made[call.node] = call
        values = self._laid_out(call, operands)
        provenance.mark("", None)
        for view in sorted(call.views):
            values[view] = self._take(view, values)
        # Inductor's in-place passes learn from the traced values which tensors share memory.
        if nodes.is_view(call.node):
            for view in (call.node, *call.picks):
                values[view] = self._take(view, values)
            self.copies.update((x, self._node_of(values[x])) for x in call.results)
            return [values[result] for result in call.results]

        for node in (call.node, *call.picks):
            self._copy(node, values)
        results = [result.meta["val"] for result in call.results]
        for result, value in zip(call.results, results, strict=True):
            copy = self.copies[result]
            track_tensor_tree(value, Proxy(copy, self.tracer), constant=None, tracer=self.tracer)
            copy.meta.update(result.meta)
        self._learn(results)
        return results

    def finish(self) -> list[Proxy]:
        """Checks that the plan has kept all effects, and returns the host's outputs."""
        # With a capacity, a plan keeps the splits of an exchange on the device.
        reads = (x for x in self.partition.calls if nodes.name_of(x) in _HOST_READS)
        unread = {node for node in reads if node not in self.made}
        ours, theirs = (
            [node for node, call in made.items() if call.purity and node not in unread]
            for made in (self.made, self.partition.calls)
        )
        if ours != theirs:
            raise Error("the plan does not make this rank's calls with effects in their order")
        needed = (*self.partition.host_outputs, *(() if unread else self._pending))
        if lost := [node for node in needed if node not in self.copies]:
            raise Error(f"no value that the plan has gives `{lost[0].name}`")
        outputs = (self._as_node(self.copies[node]) for node in self.partition.host_outputs)
        return [Proxy(node, self.tracer) for node in outputs]

    def _laid_out(self, call: Call, operands: Sequence[Tensor]) -> dict[Node, Any]:
        """The operands with their strides, and apart in memory where they were."""
        values: dict[Node, Any] = {}
        held, is_strict = set(self._held), calls.sees_memory(call.node)
        for operand, x in zip(call.operands, operands, strict=True):
            if operand in values:
                continue
            self.handed[operand], original = self._node_of(x), operand.meta["val"]
            if is_strict and operand not in self.inputs:
                x = layout.own(x, original, held)
            x = layout.with_strides(x, original)
            values[operand] = layout.stored(x) if operand in self.partition.strided else x
            if is_strict and not layout.has_strides(x, original):
                raise Error(f"the plan cannot give `{operand.name}` its strides")
            held.add(nodes.storage(x))
        return values

    def _take(self, view: Node, values: dict[Node, Any]) -> Any:
        def value(node: Node) -> Any:
            if not nodes.tensors_of(node):
                return self.constant(node)
            return values[node] if node in values else self.inputs[node]

        taken = view.target(*map_arg(view.args, value), **map_arg(view.kwargs, value))
        provenance.mark(self._names[view], None)
        return taken

    def _copy(self, node: Node, values: dict[Node, Any]) -> None:
        def argument(x: Node) -> Any:
            return self._node_of(values[x]) if x in values else self.copies[x]

        self.copies[node] = self.tracer.graph.node_copy(node, argument)
        provenance.mark("", None)

    def _learn(self, values: Sequence[Any]) -> None:
        """Notes the sizes in new values, and does all the work on the host that they allow."""
        numbers = [x for x in values if isinstance(x, SymInt)]
        for size in (*numbers, *(n for x in values if isinstance(x, Tensor) for n in x.shape)):
            if isinstance(size, SymInt):
                self._sizes.setdefault(size.node.expr, size)
        self._pending = [node for node in self._pending if not self._compute(node)]

    def _compute(self, node: Node) -> bool:
        # The plan may have done away with the tensor.
        if nodes.is_size_of_tensor(node):
            if self.knows(formula := formula_of(node.meta["val"])):
                self.copies[node] = self._node_of(self.size(formula))
        elif all(x in self.copies for x in node.all_input_nodes):
            self._copy(node, {})
        return node in self.copies

    def _node_of(self, value: Any) -> Any:
        return value if isinstance(value, int) else self.tracer.unwrap_proxy(value).node

    def _as_node(self, value: Node | int) -> Node:
        if isinstance(value, Node):
            return value
        node = self.tracer.graph.call_function(operator.add, (value, 0))
        node.meta["val"] = value
        return node
