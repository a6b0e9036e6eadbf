"""The forward pass of a sharded module, traced or eager."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as _unchecked,
)
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.utils import _apply_to_tensors
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import Module

from commsat._native import Error

from .collectives import COMPILED, gather, settle
from .roll_call import RollCall
from .weight import Weight

Place = tuple[Module, str]
"""A module, and the name of one of its own parameters."""


class Hooks(NamedTuple):
    """FSDP2's hooks around `forward`."""

    before: Callable[..., Any]
    after: Callable[..., Any]
    is_always_called: bool


@dataclass(eq=False)
class Unit:
    """A module that was passed to `fully_shard`, with the weights that a call of it gathers."""

    module: Module
    state: FSDPState
    hooks: Hooks
    forward: Callable[..., Any]
    weights: list[Weight]
    places: list[list[Place]]
    """Where each of the weights is registered. A tied one has several places."""
    parent: Unit | None = None
    is_gathered: bool = False
    has_run_eagerly: bool = False
    is_accumulating_eagerly: bool = False
    roll_call: RollCall | None = None
    prefetched: dict[str, list[FSDPModule]] = field(default_factory=dict)
    """The argument of each prefetch setter of `FSDPModule` that the user has called."""

    def install(self) -> None:
        self.module._commsat_unit = self
        kind: type = type(self.module)
        forward = _forward_of(kind, tuple(weight.key for weight in self.weights))
        self.module.forward = MethodType(forward, self.module)

    def traced(self, args: Any, kwargs: Any) -> Any:
        if self.is_accumulating_eagerly:
            torch._dynamo.graph_break(msg="FSDP2 holds gradients that only it can reduce")
        if self.is_gathered:
            return self.forward(*args, **kwargs)
        policy, device = self.state._mp_policy, self.state._device
        if self.parent is None and device.type != "cpu":
            args, kwargs = _apply_to_tensors(lambda x: x.to(device), (args, kwargs))
        if policy.cast_forward_inputs:
            args, kwargs = _cast((args, kwargs), policy.param_dtype)

        registered = [owner._parameters[name] for (owner, name), *_ in self.places]
        gathered = [self._gather(*pair) for pair in zip(self.weights, registered, strict=True)]
        # A checkpointed region may have no side effects, but these two cancel.
        _unchecked(self._register, gathered, True)
        try:
            output = self.forward(*args, **kwargs)
            settle()
            return _cast(output, policy.output_dtype)
        finally:
            _unchecked(self._register, registered, False)

    def _gather(self, weight: Weight, param: Tensor) -> Tensor:
        group = weight.group
        if group._sharded_state is not ShardedState.SHARDED:
            param = weight.fsdp_param.sharded_param
        reshard = self.state._auto_reshard_after_forward or group.post_forward_mesh_info is not None
        accumulator = weight.accumulator if weight.is_deferred and param.requires_grad else None
        return gather(param, weight.key, reshard, group.gradient_divide_factor, accumulator)

    def _register(self, tensors: list[Tensor], is_gathered: bool) -> None:
        self.is_gathered = is_gathered
        for tensor, places in zip(tensors, self.places, strict=True):
            for owner, name in places:
                owner._parameters[name] = tensor

    @torch.compiler.disable
    def before_eager(self, args: Any, kwargs: Any, is_past_limit: bool) -> Any:
        if is_past_limit and self.weights and all(x.key in COMPILED for x in self.weights):
            self._await_eager_peers()
        self.initialize()
        self.has_run_eagerly = True
        if torch.is_grad_enabled():
            self.is_accumulating_eagerly = any(not x.group.reduce_grads for x in self.weights)
        for setter, modules in self.prefetched.items():
            getattr(FSDPModule, setter)(self.module, list(filter(_runs_eagerly, modules)))
        return self.hooks.before(self.module, args, kwargs) or (args, kwargs)

    def _await_eager_peers(self) -> None:
        first = self.weights[0]
        ranks = sorted(first.fsdp_param.sharded_param.device_mesh.mesh.flatten().tolist())
        try:
            self.roll_call = self.roll_call or RollCall(f"eager {first.number}", ranks)
            self.roll_call.hold()
        except Error as error:
            raise Error(
                f"Dynamo has stopped compiling the sharded `{type(self.module).__name__}` on rank "
                f"{torch.distributed.get_rank()}, so its collectives would not match those of "
                f"ranks that still run it compiled: {error}\n"
                "Raise torch._dynamo.config.recompile_limit, or avoid the recompilations that "
                "TORCH_LOGS=recompiles shows."
            ) from None

    @torch.compiler.disable
    def after_eager(self, args: Any, output: Any) -> Any:
        replaced = self.hooks.after(self.module, args, output)
        for weight in self.weights:
            if not weight.group.is_sharded:
                weight.reshard_after_backward()
        return output if replaced is None else replaced

    def initialize(self) -> None:
        """FSDP2 takes the first module that it runs for the root, which may only run compiled."""
        if self.parent:
            self.parent.initialize()
        if len(self.state._modules) == 1:
            self.state._lazy_init()


def unit_of(module: Module) -> Unit | None:
    """A wrapper, as for checkpointing, would answer `getattr` for the module inside it."""
    unit: Unit | None = vars(module).get("_commsat_unit")
    return unit


def units_in(module: Module) -> Iterator[Unit]:
    return filter(None, map(unit_of, module.modules()))


def _runs_eagerly(module: FSDPModule) -> bool:
    unit = unit_of(module)
    return unit is None or unit.has_run_eagerly


@torch.compiler.disable
def _is_in_make_fx() -> bool:
    return get_proxy_mode() is not None


def _cast(values: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return values
    return _apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def _forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    unit = self._commsat_unit
    is_traced = torch.compiler.is_compiling() or _is_in_make_fx()
    # Dynamo cannot resume inside `try`, so after a graph break it runs all of this frame eagerly.
    try:
        if is_traced:
            return unit.traced(args, kwargs)
        args, kwargs = unit.before_eager(args, kwargs, get_eval_frame_callback() is False)
        output = unit.forward(*args, **kwargs)
    except Exception:
        if not is_traced and unit.hooks.is_always_called:
            unit.after_eager(args, None)
        raise
    return unit.after_eager(args, output)


@functools.cache
def _forward_of(kind: type[Module], layouts: tuple[str, ...]) -> FunctionType:
    """A copy of `_forward`, which only identical modules share.

    Dynamo keeps its graphs, its count of recompilations and its graph breaks by code object.
    """
    code = _forward.__code__.replace(co_name=f"{kind.__name__}.forward")
    forward = FunctionType(code, globals(), "forward")
    functools.update_wrapper(forward, kind.forward, assigned=["__doc__"], updated=[])
    return forward
