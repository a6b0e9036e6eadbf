"""Makes Inductor run a rewritten graph in the plan's order.

Its passes move collectives for the sake of locality, memory or overlap, all of which the plan has
weighed. Its scheduler also computes pointwise values as late as it can, and fuses across waits.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._inductor import config, custom_graph_pass, ir
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from . import nodes

_DISTRIBUTED = "aten_distributed_optimizations"

OPTIONAL_PASSES_OFF = {
    "_micro_pipeline_tp": False,
    "_fuse_ddp_communication": False,
    "bucket_all_gathers_fx": "none",
    "bucket_all_reduces_fx": "none",
    "bucket_reduce_scatters_fx": "none",
    "reorder_for_compute_comm_overlap": False,
    f"{_DISTRIBUTED}.allow_comms_decompositions": False,
    f"{_DISTRIBUTED}.enable_overlap_scheduling": False,
}
"""Inductor's passes over collectives that run only if the user asks for them."""

_USUAL_PASSES_OFF = {
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    f"{_DISTRIBUTED}.enable_simple_overlap": False,
}


def settings(values: Mapping[str, object]) -> Any:
    """A context with those of Inductor's settings that this version of PyTorch has."""
    return config.patch({name: x for name, x in values.items() if name in config._config})


def is_event(node: Node) -> bool:
    return nodes.is_collective(node) or nodes.is_wait(node)


def communicates(step: Any) -> bool:
    """Whether a node of Inductor's scheduler launches a collective or waits for one."""
    return isinstance(step.node, ir._CollectiveKernel)


@contextlib.contextmanager
def kept(module: GraphModule) -> Iterator[None]:
    """A context to compile `module` in. Every setting is as it was when that ends."""
    _hold_products(module)
    # Inductor has room for one such pass, and the user's own goes first.
    sorting = {"_pre_fusion_custom_pass": config._pre_fusion_custom_pass or _InGraphOrder()}
    with (
        settings(OPTIONAL_PASSES_OFF | _USUAL_PASSES_OFF | sorting),
        V.set_choices_handler(_Choices(V.choices)),
    ):
        yield


def alike_on_all_ranks() -> Any:
    """A context to compile any other graph in.

    Inductor keeps collectives in order only where it lowers them itself. Otherwise it would order
    them by each rank's own sizes.
    """
    falls_back = getattr(config, "fallback_by_default", False)
    return settings({"reorder_for_peak_memory": False} if falls_back else {})


def _hold_products(module: GraphModule) -> None:
    """Inductor would make one `addmm` of a product and a later sum, in the place of the sum."""
    graph, held = module.graph, set[Node]()
    products: set[Node] = set()
    for node in list(graph.nodes):
        if is_event(node):
            held |= products
            products = set()
        elif nodes.name_of(node) == "mm":
            products.add(node)
        elif nodes.name_of(node) == "add":
            for product in (x for x in node.all_input_nodes if x in held):
                with graph.inserting_before(node):
                    value = graph.call_function(
                        torch.ops._inductor_test.realize.default, (product,)
                    )
                value.meta["val"] = product.meta["val"]
                node.replace_input_with(product, value)
    module.recompile()


_Pass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


class _InGraphOrder(_Pass):
    """Puts each kernel where the last of its operators stands in the graph."""

    def __call__(self, steps: list[Any]) -> list[Any]:
        places = {node: place for place, node in enumerate(V.graph.graph.nodes)}
        positions, position = {}, 0
        for step in steps:
            origins = (origin for part in step.get_nodes() for origin in part.node.origins)
            position = max((places[x] for x in origins if x in places), default=position)
            positions[step] = position
        steps = V.graph.scheduler.topological_sort_schedule(
            sorted(steps, key=positions.__getitem__)
        )
        # After each round of fusion, Inductor sorts by these numbers.
        for number, step in enumerate(steps):
            for part in {step, *step.get_nodes()}:
                part.min_order = part.max_order = number
        return steps

    def uuid(self) -> bytes:
        return bytes(custom_graph_pass.get_hash_for_files((__file__,)))


class _Choices:
    """Inductor's heuristics, less the fusions that would move work across a launch or a wait."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual
        self._events: dict[Any, list[int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def can_fuse(self, scheduler: Any, first: Any, second: Any, *rest: Any) -> bool:
        """A fused kernel runs in the place of its first member, after all that it reads."""
        if scheduler not in self._events:
            self._events[scheduler] = sorted(
                x.min_order for x in filter(communicates, scheduler.nodes)
            )
        events = self._events[scheduler]
        following = bisect.bisect(events, min(first.min_order, second.min_order))
        if following < len(events):
            members = first.get_operation_names() | second.get_operation_names()
            reads = (*first.unmet_dependencies, *second.unmet_dependencies)
            writers = {scheduler.name_to_buf[read.name].defining_op_name() for read in reads}
            needed = (scheduler.name_to_fused_node[name] for name in writers if name not in members)
            if any(step.min_order >= events[following] for step in needed):
                return False
        return bool(self._usual.can_fuse(scheduler, first, second, *rest))
