"""Judges whether one rank could give a graph new sizes while its peers keep theirs.

Such a rank must still send what its peers expect. So its plan may not gather what the original
only sums over, such as the tokens of a weight's gradient.
"""

from __future__ import annotations

from torch import Tensor
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput
from torch.fx import Node

from . import nodes, updates
from .baseline import Baseline
from .inputs import Inputs


def may_change(baseline: Baseline, inputs: Inputs) -> bool:
    """State keeps its shape, as does a tensor of that shape, which is taken for its gradient."""
    if not baseline.flags.get("is_inference"):
        return True
    placeholders = baseline.module.graph.find_nodes(op="placeholder")
    static = {placeholders[index] for index in baseline.flags.get("static_input_idxs", ())}
    state = static | updates.writes_of(baseline.module).keys()
    tensors = {node: x for node in placeholders if isinstance(x := nodes.value_of(node), Tensor)}
    shapes = {str(x.shape) for node, x in tensors.items() if node in state}

    def is_steady(node: Node, x: Tensor) -> bool:
        known = inputs.behind(node)
        is_shared = _is_dtensor(node) or bool(known and known.replicas)
        return x.ndim == 0 or is_shared or str(x.shape) in shapes

    return not all(is_steady(node, x) for node, x in tensors.items())


def _is_dtensor(node: Node) -> bool:
    origin = node.meta.get("desc")
    return isinstance(origin, SubclassGetAttrAOTInput) and origin.attr == "_local_tensor"
