"""The methods of `FSDPModule` that have to mean something else in a compiled graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch.distributed.fsdp import FSDPModule

from commsat._native import Error

from . import accumulation
from .unit import Unit, units_in
from .weight import Weight


def refusal(feature: str) -> Error:
    return Error(
        f"commsat.fully_shard cannot put {feature} into a compiled graph\n"
        "Leave it out, or shard this module with torch.distributed.fsdp.fully_shard."
    )


def _refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise refusal(f"the effect of `{name}`")

    return refuse


class ShardedModule(FSDPModule):
    _commsat_unit: Unit

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A slice of a container, such as `nn.Sequential`, is an ordinary container."""
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise Error(
            f"a sharded `{type(self).__name__}` cannot be copied or pickled, as under FSDP2\n"
            "Copy the module before it is sharded, or save its state_dict."
        )

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        super().set_requires_gradient_sync(requires_gradient_sync, recurse=recurse)
        change = accumulation.resume if requires_gradient_sync else accumulation.defer
        change(self._commsat_weights(recurse))

    if hasattr(FSDPModule, "finalize_backward"):

        def finalize_backward(self, *, async_op: bool = False) -> Any:
            handle = super().finalize_backward(async_op=async_op)
            accumulation.reduce_waiting()
            return handle

    if hasattr(FSDPModule, "reset_iter_state"):

        def reset_iter_state(self) -> None:
            super().reset_iter_state()
            accumulation.discard(self._commsat_weights(recurse=True))

    def unshard(self, async_op: bool = False) -> Any:
        handle = super().unshard(async_op)
        for weight in self._commsat_weights(recurse=False):
            weight.reshard_after_backward()
        return handle

    # FSDP2 must prefetch only for modules that it runs itself, which is known when they have run.
    def set_modules_to_forward_prefetch(self, modules: list[FSDPModule]) -> None:
        super().set_modules_to_forward_prefetch(modules)
        self._commsat_unit.prefetched["set_modules_to_forward_prefetch"] = list(modules)

    def set_modules_to_backward_prefetch(self, modules: list[FSDPModule]) -> None:
        super().set_modules_to_backward_prefetch(modules)
        self._commsat_unit.prefetched["set_modules_to_backward_prefetch"] = list(modules)

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        if reduce_scatter_unused_params:
            raise refusal("reductions for parameters that a rank has not used")

    set_all_reduce_hook = _refused("set_all_reduce_hook")
    set_custom_all_gather = _refused("set_custom_all_gather")
    set_custom_all_reduce = _refused("set_custom_all_reduce")
    set_custom_reduce_scatter = _refused("set_custom_reduce_scatter")

    def _commsat_weights(self, recurse: bool) -> list[Weight]:
        """Modules that were sharded as one list share their settings."""
        units = units_in(self) if recurse else [self._commsat_unit]
        peers = (peer._commsat_unit for unit in units for peer in unit.state._modules)
        return [weight for peer in peers for weight in peer.weights]


@functools.cache
def sharded_class(kind: type) -> type:
    """It has the name that FSDP2 would give it."""
    return type(f"FSDP{kind.__name__}", (ShardedModule, kind), {})
