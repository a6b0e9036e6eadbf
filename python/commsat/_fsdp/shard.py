"""Lets FSDP2 shard a module, and then takes over its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._dynamo import OptimizedModule
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn import Module

from commsat._native import Error

from . import accumulation
from .module import refusal, sharded_class
from .unit import Hooks, Place, Unit, units_in
from .weight import Weight

_IS_SHARDED = "_commsat_is_sharded"


def shard(target: Any, **options: Any) -> None:
    is_one = isinstance(target, Module)
    modules = [_uncompiled(module) for module in ([target] if is_one else target)]
    _check(modules, options)
    kinds: dict[Module, type] = {module: type(module) for module in modules}
    originals = {
        (owner, name): owner._parameters[name] for x in modules for owner, name in _places(x)
    }

    fully_shard(modules[0] if is_one else modules, **options)

    # FSDP2 changes the class of each module, unless it lies inside another one of the list.
    outermost = [module for module, kind in kinds.items() if type(module) is not kind]
    state = outermost[0]._get_fsdp_state()
    weights = _weights(state, originals)
    for module in outermost:
        module.__class__ = sharded_class(kinds[module])
        unit = _take_over(module, state, weights)
    state._root_post_backward_final_callback = _then_reduce(unit)


def _uncompiled(module: Module) -> Module:
    """The gathers belong inside what `torch.compile` has wrapped."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def _places(module: Module) -> list[Place]:
    return [
        (owner, name)
        for owner in module.modules()
        for name, param in owner._parameters.items()
        if param is not None
    ]


def _check(modules: list[Module], options: dict[str, Any]) -> None:
    if isinstance(options.get("offload_policy"), CPUOffloadPolicy):
        raise refusal("the transfers of `CPUOffloadPolicy`")
    ignored = set(options.get("ignored_params") or ())
    for name, param in (pair for module in modules for pair in module.named_parameters()):
        if param not in ignored and hasattr(param, _IS_SHARDED):
            raise Error(
                f"`{name}` is tied to a parameter that an earlier call has sharded\n"
                "Shard the modules that share it in one call, as a list or through their parent."
            )


def _weights(state: Any, originals: dict[Place, Tensor]) -> dict[Place, Weight]:
    """The places whose parameters `state` has just sharded."""
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    weights = {}
    for group in groups:
        for fsdp_param in group.fsdp_params:
            info = fsdp_param._module_info
            if hasattr(fsdp_param.sharded_param._local_tensor, "fsdp_pre_all_gather"):
                raise refusal(f"the `fsdp_pre_all_gather` of `{info.param_name}`")
            original = originals[info.module, info.param_name]
            setattr(original, _IS_SHARDED, True)
            ties = zip(info.shared_modules, info.shared_param_names, strict=True)
            weight = Weight(original, fsdp_param, group)
            weights.update(dict.fromkeys([(info.module, info.param_name), *ties], weight))
    return weights


def _take_over(module: Module, state: Any, weights: dict[Place, Weight]) -> Unit:
    own: dict[Weight, list[Place]] = {}
    for place in _places(module):
        if place in weights:
            own.setdefault(weights[place], []).append(place)
    unit = Unit(module, state, _take_hooks(module), module.forward, [*own], [*own.values()])
    for inner in units_in(module):
        inner.parent = inner.parent or unit
    # Dynamo skips its guards on a module with this mark, and would confuse different blocks.
    for owner in module.modules():
        vars(owner).pop("_is_fsdp_managed_module", None)
    unit.install()
    return unit


def _take_hooks(module: Module) -> Hooks:
    """Dynamo breaks the graph at these hooks. FSDP2 has put one first and the other last."""
    key, before = module._forward_pre_hooks.popitem(last=False)
    del module._forward_pre_hooks_with_kwargs[key]
    key, after = module._forward_hooks.popitem()
    return Hooks(before, after, module._forward_hooks_always_called.pop(key, False))


def _then_reduce(unit: Unit) -> Callable[[], None]:
    """FSDP2 calls this at the end of a backward pass, and older pipeline schedules call it too."""
    finish = unit.state._root_post_backward_final_callback

    def finish_and_reduce() -> None:
        unit.initialize()
        finish()
        accumulation.reduce_waiting()

    return finish_and_reduce
