"""`torch.compile(step, backend="commsat")`.

Graphs are rewritten after AOTAutograd and before Inductor looks in its cache. So the cache's key is
the rewritten graph, and a hit can neither bring back an old plan nor skip the agreement.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.utils import dynamo_timed
from torch._functorch import config as autograd_config
from torch._guards import CompileContext, TracingContext
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, record_original_output_strides
from torch.fx import GraphModule

from commsat._fsdp import IS_COMPARED
from commsat._native import Error
from commsat._options import checked, from_environment
from commsat._report import RECORDS, report
from commsat._versions import warn_if_untested

from . import backward, lengths, order, saved, unseen
from .baseline import Baseline
from .history import Site
from .inputs import Inputs
from .offer import log
from .rewrite import Compilation, alone
from .voting import ORIGINAL, Risk

_TIMEOUT_SECONDS = 120

# The options that only the backend has, with what each must be.
_OWN_OPTIONS: dict[str, tuple[Any, str]] = {
    "inductor": (Mapping, "a dictionary"),
    "mode": (str, "a string"),
    "ranks": (Iterable, "a list of ranks"),
    "report": (str | os.PathLike, "a path"),
    "timeout": (SupportsFloat, "a number of seconds"),
}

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
    options = _with_environment(options or {})
    search = checked(options, others=list(_OWN_OPTIONS))
    patches = {
        **torch._inductor.list_mode_options(mode or options.get("mode", "default")),
        **options.get("inductor", {}),
    }
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return _inductor(module, example_inputs, compile_fx_inner, patches)

    compilation = Compilation(
        traced=TracingContext.get_traced_code(),
        inputs=Inputs(module, example_inputs),
        options=search,
        objective=options.get("objective", "time"),
        finds_cluster="cluster" not in options,
        ranks=_ranks(options["ranks"]) if "ranks" in options else None,
        timeout=float(options.get("timeout", _TIMEOUT_SECONDS)),
    )

    def rewrite_and_compile(graph: GraphModule, inputs: Sequence[Any], **flags: Any) -> Any:
        record_original_output_strides(graph)
        is_backward = flags.get("is_backward")
        with dynamo_timed("commsat"):
            baseline = Baseline(graph, inputs, flags).with_async_tp()
            has_changed = compilation.rewrite(baseline, "backward" if is_backward else "forward")
        graph = baseline.module if has_changed else graph
        lower = functools.partial(compile_fx_inner, graph, inputs, **flags)
        with order.kept(graph) if has_changed else order.alike_on_all_ranks():
            return backward.compile_early(lower) if is_backward else lower()

    # Inductor's passes change the graph that they are given.
    original, shapes = GraphModule(module, _copied(module.graph)), lengths.of_inputs(module)
    patches |= saved.partitioner(patches)
    token = IS_COMPARED.set(True)
    try:
        with autograd_config.patch(_AUTOGRAD_CONFIG):
            compiled = _inductor(module, example_inputs, rewrite_and_compile, patches)
    except RestartAnalysis:
        raise
    except Exception as error:
        site = compilation.site
        is_planned = (site and site.has_plan()) or compilation.variant.adoptions
        # Dynamo may answer an error in compiling by running eagerly, on this rank alone.
        if isinstance(error, Error) or is_planned:
            return backward.raising(error)
        raise
    finally:
        IS_COMPARED.reset(token)
    compilation.finish(shapes, _is_at_recompile_limit())
    RECORDS.extend(compilation.records)
    if compilation.records and "report" in options:
        _save_report(os.fspath(options["report"]))
    if compilation.site is None:
        unseen.warn_if_hooks_communicate(example_inputs)
        return compiled
    return _in_step_with_peers(compiled, original, compilation, compilation.site)


def _reset() -> None:
    """`torch._dynamo.reset()` calls this, to free the memory pools of Inductor's CUDA graphs."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]


def _with_environment(given: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is `None` takes its default, whatever the environment says."""
    options = {**from_environment(list(_OWN_OPTIONS)), **given}
    options = {name: value for name, value in options.items() if value is not None}
    for name, (kind, wanted) in _OWN_OPTIONS.items():
        if name in options and not isinstance(options[name], kind):
            raise Error(f"option `{name}` must be {wanted}, not {options[name]!r}")
    return options


def _save_report(path: str) -> None:
    if dist.get_rank() == 0 or "{rank}" in path:
        # The peers are about to run the plan, so this rank must get there too.
        try:
            report().save(path.replace("{rank}", str(dist.get_rank())))
        except (Error, OSError) as error:
            log.warning("commsat cannot write its report: %s", error)


def _inductor(
    module: GraphModule, inputs: Sequence[Any], inner: Callable[..., Any], patches: dict[str, Any]
) -> Callable[..., Any]:
    compiled: Callable[..., Any] = compile_fx(module, inputs, inner, config_patches=patches)
    return compiled


def _copied(graph: torch.fx.Graph) -> torch.fx.Graph:
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _ranks(given: Sequence[int]) -> list[int]:
    ranks = sorted(set(given))
    if dist.get_rank() not in ranks or not set(ranks) <= set(range(dist.get_world_size())):
        raise Error(f"option `ranks` must list ranks of the job, {dist.get_rank()} among them")
    return ranks


def _in_step_with_peers(
    compiled: Callable[..., Any], original: Callable[..., Any], compilation: Compilation, site: Site
) -> Callable[..., Any]:
    """Runs `compiled` if the peers run its plan, and `original`, eagerly, if they run none."""
    variant = compilation.variant
    inputs = compilation.inputs
    usual = site.usual_plan(variant)

    def run(*values: Any) -> Any:
        site.calls += 1
        variant.last_call = site.calls
        if site.voting is None:
            return compiled(*values)
        wanted, objection = variant.ballot, variant.objection
        if variant.plan != ORIGINAL and (unmarked := inputs.lost_mark(values)):
            wanted, objection = ORIGINAL, unmarked
            site.voting.start(Risk.RIVALS)
        chosen = site.voting.enter(wanted, usual)
        if chosen == wanted == variant.ballot:
            return compiled(*values)
        if chosen != ORIGINAL:
            raise alone(site, objection or "its graph has another plan")
        site.say("in some calls its ranks do not all have the same plan, and it then runs eagerly")
        return original(*values)

    return run


def _is_at_recompile_limit() -> bool:
    config, compiled = torch._dynamo.config, CompileContext.current_compile_id().frame_compile_id
    return bool(
        (compiled or 0) + 1 >= min(config.recompile_limit, config.accumulated_recompile_limit)
    )
