"""What commsat needs to know of a parameter that FSDP2 has sharded."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor

from .collectives import Group, Layout, ModelParallel, key_of

_NUMBERS = itertools.count()


class Weight:
    def __init__(self, original: Tensor, fsdp_param: FSDPParam, group: FSDPParamGroup) -> None:
        self.fsdp_param, self.group = fsdp_param, group
        self.number = next(_NUMBERS)
        """Puts the weights in an order that is the same on all ranks."""
        self.layout = _layout(original, fsdp_param)
        self.key = key_of(self.layout)
        self.is_deferred = False
        """Whether compiled code leaves the gradient in `accumulator`, instead of reducing it."""
        self.accumulator: Any = None

    def reshard_after_backward(self) -> None:
        """Makes a compiled backward pass drop the whole weight that FSDP2 may have left behind.

        FSDP2 does so in its own backward pass. Otherwise it would use a stale copy after the
        optimizer's step.
        """
        param = self.fsdp_param.sharded_param
        hooks = param._post_accumulate_grad_hooks or {}
        if param.requires_grad and self._reshard not in hooks.values():
            param.register_post_accumulate_grad_hook(self._reshard)

    def _reshard(self, _: Tensor) -> None:
        if self.group.reshard_after_backward and self.group._training_state is TrainingState.IDLE:
            self.group.reshard()


def _layout(original: Tensor, fsdp_param: FSDPParam) -> Layout:
    # A traced DTensor forgets its `grad_dtype`.
    has_grad_dtype = getattr(fsdp_param, "_has_sharded_grad_dtype_override", False)
    grad_dtype = fsdp_param.sharded_grad_dtype if has_grad_dtype else None
    return Layout(
        shape=tuple(fsdp_param._orig_size),
        dim=fsdp_param.fsdp_placement.dim,
        shards=_group(getattr(fsdp_param.mesh_info, "shard_process_group", None)),
        replicas=_group(getattr(fsdp_param.mesh_info, "replicate_process_group", None)),
        param_dtype=fsdp_param.mp_policy.param_dtype,
        reduce_dtype=fsdp_param.mp_policy.reduce_dtype or grad_dtype,
        model_parallel=_model_parallel(original, fsdp_param),
    )


def _group(group: ProcessGroup | None) -> Group | None:
    return Group(group.group_name, group.size()) if group and group.size() > 1 else None


def _model_parallel(original: Tensor, fsdp_param: Any) -> ModelParallel | None:
    is_annotated = getattr(fsdp_param, "is_spmd_types", False)
    if not is_annotated and not isinstance(original, DTensor):
        return None
    spec = fsdp_param._unsharded_dtensor_spec if is_annotated else original._spec
    return ModelParallel(
        mesh=spec.mesh,
        groups=tuple(group.group_name for group in spec.mesh.get_all_groups()),
        placements=spec.placements,
        data_axes=tuple(sorted(getattr(fsdp_param, "_dp_dim_indices", ()))),
        gradient_placements=fsdp_param._spmd_grad_placements if is_annotated else None,
    )
