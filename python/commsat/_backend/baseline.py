"""What Inductor would make of a graph with the user's settings. A plan has to beat that."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner, fake_tensor_prop
from torch._inductor.fx_passes.micro_pipeline_tp import micro_pipeline_tp_pass
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from . import messages, nodes, order
from .offer import log

# The other ranks wait while the first one asks Inductor, which takes longer for a larger graph.
_MOST_NODES = 5000

# Inductor does the work of these rules too: it forms `addmm`, and drops what changes nothing.
_RULES = ["add_product", "product_add", "same_dtype", "same_shape", "transpose_back", "whole_slice"]

# These would take long, leave files, or run code of the user's that may communicate.
_ONLY_ORDERING = {
    **order.OPTIONAL_PASSES_OFF,
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
    "_post_fusion_custom_pass": None,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "trace.enabled": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "distributed_max_autotune_gemm": False,
    "benchmark_fusion": False,
    "combo_kernels": False,
    "aten_distributed_optimizations.enable_low_contention_collectives": False,
}


@dataclass
class Baseline:
    module: GraphModule
    inputs: Sequence[Any]
    flags: Mapping[str, Any]
    """What Inductor is told of the graph."""

    def with_async_tp(self) -> Baseline:
        """Fuses what async-TP would. Its kernels then stay, with a plan as without one."""
        if not config._micro_pipeline_tp or not any(messages.collectives(self.module)):
            return self
        fused = _copied(self.module)
        view_to_reshape(fused)
        remove_noop_ops(fused.graph)
        micro_pipeline_tp_pass(fused.graph)
        if _launches(fused) == _launches(self.module):
            return self
        fused.recompile()
        with torch.no_grad():
            fake_tensor_prop(fused, self.inputs)
        return Baseline(fused, self.inputs, self.flags)

    def key(self) -> object:
        """All that `of` depends on, besides the version of PyTorch."""
        values = (x for node in self.module.graph.nodes for x in nodes.tensors_of(node))
        layouts = [f"{x.dtype} {x.device.type} {x.shape} {x.stride()}" for x in values]
        settings = config.save_config_portable().items()
        plain = {name: x for name, x in settings if isinstance(x, int | float | str)}
        return str(self.module.graph), layouts, plain, self._phase(), self._passes()

    def of(self, members: Mapping[str, Node], is_timed: bool) -> dict[str, Any]:
        """The baseline of a partition, as the library reads it. `members` has its names."""
        names = {node: name for name, node in members.items()}
        events = []
        for node in self._order if is_timed else ():
            if nodes.is_wait(node):
                launches = (x.args[0] if nodes.is_item(x) else x for x in node.all_input_nodes)
                events += [{"wait": names[launch]} for launch in launches if launch in names]
            elif node in names:
                events.append({"launch" if nodes.is_collective(node) else "compute": names[node]})
        return {"order": events, "rules": _RULES if is_timed else [], "passes": self._passes()}

    def _phase(self) -> dict[str, bool]:
        return {name: bool(self.flags.get(name)) for name in ("is_backward", "is_inference")}

    def _passes(self) -> list[str]:
        """commsat's passes that stand in for those which the user has turned on in Inductor.

        Inductor's own cannot be tried on one rank, since they time kernels and communicate.
        """
        distributed = config.aten_distributed_optimizations
        overlaps = distributed.enable_overlap_scheduling or config.reorder_for_compute_comm_overlap
        is_bucketed = {
            "all_gather_into_tensor": config.bucket_all_gathers_fx != "none",
            "reduce_scatter_tensor": config.bucket_reduce_scatters_fx != "none",
            "all_reduce": config.bucket_all_reduces_fx != "none" or config._fuse_ddp_communication,
        }
        repeated = [name for name, count in _launches(self.module).items() if count > 1]
        buckets = (distributed.enable_overlap_scheduling and distributed.collective_bucketing) or (
            repeated and all(map(is_bucketed.get, repeated))
        )
        return ["raise", "sink", "fill"] * bool(overlaps) + ["bucket"] * bool(buckets)

    @functools.cached_property
    def _order(self) -> list[Node]:
        """The graph's nodes as Inductor would issue them, or none if that is unknown."""
        own = {node.name: node for node in self.module.graph.nodes}
        # Lowering a graph with symbols could add guards, which would make this rank differ.
        if len(own) > _MOST_NODES or any(map(_has_symbols, own.values())):
            return []
        trial = _copied(self.module)
        # A node that replaces another inherits its stack trace, which can thus carry its name.
        for node in trial.graph.nodes:
            node.stack_trace = node.name
        try:
            with order.settings(_ONLY_ORDERING | {"_pre_fusion_custom_pass": _stop_before_codegen}):
                compile_fx_inner(trial, self.inputs, **self._phase())
        except _Scheduled as scheduled:
            steps = ((own[name], sends) for name, sends in scheduled.args if name in own)
            # A copy that Inductor makes for a collective has the collective among its origins.
            return list({x: None for x, sends in steps if sends or not order.is_event(x)})
        except Exception:
            log.debug("cannot tell how Inductor would order the graph", exc_info=True)
        return []


class _Scheduled(BaseException):
    """Carries the order out of Inductor, past the handlers that report its errors.

    Each argument has a node's name, and whether the step that it is part of communicates.
    """


def _stop_before_codegen(steps: list[Any]) -> list[Any]:
    """Inductor has no hook after its last reordering, which generating the code follows."""
    scheduler = V.graph.scheduler

    def stop() -> None:
        parts = (part for step in scheduler.nodes for part in step.get_nodes())
        origins = ((node, part) for part in parts for node in sorted(part.node.origins))
        raise _Scheduled(*((x.stack_trace, order.communicates(part)) for x, part in origins))

    scheduler.codegen = stop
    return steps


def _has_symbols(node: Node) -> bool:
    is_symbol = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbol or has_free_symbols(nodes.tensors_of(node))


def _launches(module: GraphModule) -> Counter[str]:
    return Counter(map(nodes.name_of, messages.collectives(module)))


def _copied(module: GraphModule) -> GraphModule:
    """Inductor's passes change the graph that they are given, and its subgraphs."""
    result = GraphModule(module, copy.deepcopy(module.graph))
    result.meta = dict(module.meta)
    for name, inner in list(result.named_children()):
        if isinstance(inner, GraphModule):
            setattr(result, name, _copied(inner))
    return result
