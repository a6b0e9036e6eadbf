"""Repairs the order of the values that a forward graph saves for its backward.

AOTAutograd expects tensors, then objects such as a DTensor's mesh, then sizes. But its partitioner
puts the generator states of a checkpointed dropout after the objects.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files
from torch.fx import GraphModule, Node


def partitioner(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's setting for it, unless the user has a partitioner."""
    given = patches.get("custom_partitioner_fn", config.custom_partitioner_fn)
    return {"custom_partitioner_fn": given or _ObjectsAfterTensors()}


class _ObjectsAfterTensors(CustomPartitionerFn):
    def __call__(
        self, joint: GraphModule, inputs: Sequence[object], **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
        taken = backward.graph.find_nodes(op="placeholder")
        if states := [node for node in taken if node.name.startswith("rng_state_output")]:
            for node in reversed(taken[: taken.index(states[0])]):
                if _kind(node) == _OBJECT:
                    states[-1].append(node)
            output, own = forward.graph.output_node(), options["num_fwd_outputs"]
            output.args = ((*output.args[0][:own], *sorted(output.args[0][own:], key=_kind)),)
            forward.recompile()
            backward.recompile()
        return forward, backward

    def uuid(self) -> bytes:
        return bytes(get_hash_for_files((__file__,)))


_TENSOR, _OBJECT, _SIZE = range(3)


def _kind(node: Node) -> int:
    value = node.meta.get("val")
    if isinstance(value, SymInt | SymFloat | SymBool | int | float):
        return _SIZE
    return _TENSOR if value is None or isinstance(value, Tensor) else _OBJECT
