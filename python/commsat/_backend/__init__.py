"""`torch.compile(step, backend="commsat")`.

Graphs are rewritten after AOTAutograd and before Inductor looks in its cache. So the cache's key is
the rewritten graph, and a hit can neither bring back an old plan nor skip the agreement.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.utils import dynamo_timed
from torch._functorch import config as autograd_config
from torch._guards import CompileContext, TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, record_original_output_strides
from torch.fx import GraphModule

from commsat._native import Error
from commsat._options import request
from commsat._versions import warn_if_untested

from .history import HISTORY
from .inputs import Inputs, check_marks
from .rewrite import Compilation

_TIMEOUT_SECONDS = 120

# A hit in these caches would skip the agreement, and ranks must meet for the backward graph when
# they do for the forward.
_AUTOGRAD_CONFIG = {
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    "force_non_lazy_backward_lowering": True,
}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    warn_if_untested(torch.__version__)
    options = options or {}
    search = request(options, others=("inductor", "ranks", "timeout"))
    patches = {
        **torch._inductor.list_mode_options(mode or "default"),
        **options.get("inductor", {}),
    }
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return _inductor(module, example_inputs, compile_fx_inner, patches)

    ranks = _ranks(options)
    compilation = Compilation(
        site=HISTORY.site(TracingContext.get_traced_code(), ranks),
        inputs=Inputs(module, example_inputs),
        request=search,
        objective=options.get("objective", "time"),
        ranks=ranks,
        timeout=float(options.get("timeout", _TIMEOUT_SECONDS)),
    )

    def rewrite_and_compile(graph: GraphModule, inputs: Sequence[Any], **flags: Any) -> Any:
        record_original_output_strides(graph)
        phase = "backward" if flags.get("is_backward") else "forward"
        with dynamo_timed("commsat"):
            has_changed = compilation.rewrite(graph, phase)
        if not has_changed:
            return compile_fx_inner(graph, inputs, **flags)
        with inductor_config.patch(reorder_for_locality=False):
            return compile_fx_inner(graph, inputs, **flags)

    try:
        with autograd_config.patch(_AUTOGRAD_CONFIG):
            compiled = _inductor(module, example_inputs, rewrite_and_compile, patches)
    except RestartAnalysis:
        raise
    except Exception as error:
        if isinstance(error, Error) or compilation.site.has_plan():
            return _raising(error)
        raise
    finally:
        _forbid_eager(compilation)
    return _counted(compiled, compilation) if compilation.agreements else compiled


def _inductor(
    module: GraphModule, inputs: Sequence[Any], inner: Callable[..., Any], patches: dict[str, Any]
) -> Callable[..., Any]:
    compiled: Callable[..., Any] = compile_fx(module, inputs, inner, config_patches=patches)
    return compiled


def _ranks(options: Mapping[str, Any]) -> list[int]:
    world = range(dist.get_world_size())
    ranks = sorted(set(options.get("ranks", world)))
    if dist.get_rank() not in ranks or not all(rank in world for rank in ranks):
        raise Error(f"option `ranks` must list ranks of the job, {dist.get_rank()} among them")
    return ranks


def _counted(compiled: Callable[..., Any], compilation: Compilation) -> Callable[..., Any]:
    site, agreements = compilation.site, compilation.agreements
    marks = compilation.inputs.marks() if any(each.name for each in agreements) else []

    def run(*values: Any) -> Any:
        check_marks(marks, values)
        site.enter(agreements)
        return compiled(*values)

    return run


def _raising(error: Exception) -> Callable[..., Any]:
    """Dynamo may answer an error in compiling by running eagerly, on this rank alone."""

    def run(*_: Any) -> Any:
        raise error

    return run


def _forbid_eager(compilation: Compilation) -> None:
    """Past its recompile limit, Dynamo runs a function eagerly, perhaps on one rank alone."""
    config, compiled = torch._dynamo.config, CompileContext.current_compile_id().frame_compile_id
    limit = min(config.recompile_limit, config.accumulated_recompile_limit)
    if compilation.site.has_plan() and (compiled or 0) + 1 >= limit:
        config.suppress_errors, config.fail_on_recompile_limit_hit = False, True
