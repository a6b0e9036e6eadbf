"""Compares an operator with its declaration, on one rank or on all of a job's together."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload

from commsat._declared import declared_in
from commsat._native import Error, Optimizer, Program
from commsat._options import StrPath, checked
from commsat._plan import builder

from . import properties
from .example import Example, compare_schema

T = TypeVar("T")

_DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def check(
    given: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    rules: StrPath | Sequence[StrPath],
    tolerance: float | None,
) -> list[str]:
    operator = _overload(given)
    optimizer = Optimizer(checked({"rules": rules, "default_rules": False, "check_rules": False}))
    declarations = declared_in(optimizer)
    if (declaration := declarations.get(str(operator))) is None:
        known = ", ".join(declarations) or "none"
        raise Error(f"the rules do not declare `{operator}`; they declare {known}")
    if declaration.knows_ranks and not dist.is_initialized():
        raise Error(f"`{operator}` names a group, so check it on every rank of a job")
    try:
        compare_schema(operator, declaration)
        if len(args) > len(declaration.parameters):
            raise Error(f"it takes {len(declaration.parameters)} arguments, not {len(args)}")
        arguments = {**dict(zip(declaration.parameters, args, strict=False)), **kwargs}
        with torch.no_grad():
            return _confirm(Example(operator, declaration, arguments, tolerance), optimizer)
    except Error as error:
        about = f"`{operator}` against the declaration of `{declaration.name}`"
        raise Error(f"{about}: {error}") from error.__cause__


def _overload(given: Any) -> OpOverload:
    if isinstance(given, str):
        name, given = given, torch.ops
        for word in name.removeprefix("torch.ops.").replace("::", ".").split("."):
            if (given := getattr(given, word, None)) is None:
                raise Error(f"PyTorch has no operator `{name}`; import the library that defines it")
    found = getattr(given, "_opoverload", None) or getattr(given, "default", given)
    if not isinstance(found, OpOverload):
        raise Error(f"{given!r} is not an operator under `torch.ops`, nor a `custom_op`")
    return found


def _confirm(example: Example, optimizer: Optimizer) -> list[str]:
    declaration = example.declaration
    ranks = _Ranks(is_job=declaration.knows_ranks)
    call = Program.parse(_graph(example, ranks.gather(lambda: _described(example))))
    text, definition = optimizer.claims(call, ranks.own)
    claims, confirmed = json.loads(text), ["its schema", "its results' types"]
    results = ranks.each(example.run)
    ranks.each(lambda: _compare_types(example, results, claims["types"]))
    ranks.each(lambda: example.compare_fake(results))
    if definition is not None:
        wanted = ranks.each(lambda: _run(definition, example, ranks))
        is_exact = declaration.numerics == "exact"
        ranks.each(lambda: example.compare("its definition", results, wanted, is_exact))
        confirmed.append("its definition")
    if declaration.purity == "pure" and not declaration.knows_ranks:
        exactly = Example(example.operator, declaration, example.arguments, tolerance=0.0)
        exactly.compare("`purity pure`", example.run(), results)
        confirmed.append("`purity pure`")
    if claims["properties"]:
        confirmed += properties.check(example, claims["properties"])
    return confirmed


class _Ranks:
    """Every rank hears of any rank's failure, so that none is left waiting in the next step."""

    def __init__(self, is_job: bool) -> None:
        self.is_job, self.own = is_job, dist.get_rank() if is_job else 0

    def each(self, work: Callable[[], T]) -> T:
        done: list[T] = []
        self.gather(lambda: done.append(work()))
        return done[0]

    def gather(self, work: Callable[[], T]) -> list[T]:
        value, failure, cause = None, None, None
        try:
            value = work()
        except Error as error:
            failure = str(error)
        except Exception as error:
            failure, cause = f"{type(error).__name__}: {error}", error
        outcomes: list[Any] = [(value, failure)]
        if self.is_job:
            outcomes *= dist.get_world_size()
            dist.all_gather_object(outcomes, (value, failure))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise Error(f"on rank {rank}, {failure}" if self.is_job else failure) from cause
        return [value for value, _ in outcomes]


def _process_groups(example: Example) -> dict[str, Any]:
    names = {x: example.arguments.get(x) for x in example.declaration.of_kind("group")}
    for parameter, name in names.items():
        if isinstance(name, dist.ProcessGroup):
            raise Error(f"`{parameter}` must be a group's name, so pass its `group_name`")
    resolve = dist.distributed_c10d._resolve_process_group
    return {parameter: resolve(name) for parameter, name in names.items() if name is not None}


def _described(example: Example) -> dict[str, Any]:
    """The arguments as plain values: a tensor's dtype and shape, and a group's ranks."""
    plain = dict(example.arguments)
    for name, value in plain.items():
        dtype = value.dtype if isinstance(value, Tensor) else value
        if isinstance(dtype, torch.dtype) and dtype not in _DTYPES:
            raise Error(f"`{name}` has the dtype {dtype}, which this check does not support")
    plain |= {name: (x.dtype, list(x.shape)) for name, x in example.tensors().items()}
    groups = _process_groups(example).items()
    return plain | {name: dist.get_process_group_ranks(group) for name, group in groups}


def _graph(example: Example, ranks: Sequence[Mapping[str, Any]]) -> str:
    """The example as a graph that ends in the call."""
    if any(each.keys() != ranks[0].keys() for each in ranks):
        raise Error("the ranks give different parameters")
    kinds, lines, arguments, operands = example.declaration.parameters, [], [], list[str]()
    for name in ranks[0]:
        values = [each[name] for each in ranks]
        if name in example.tensors():
            dtypes, shapes = zip(*values, strict=True)
            value = f"${len(operands)}"
            value = f"written({value})" if kinds.get(name) == "written" else value
            operands.append(f"operand_{len(operands)}")
            lines.append(f"input {operands[-1]}: {_spell(name, dtypes)}{_spell(name, shapes)}")
        elif kinds.get(name) == "group" and values[0] is not None:
            value = f"group_{len(lines)}"
            lines.insert(0, f"group {value} = {[list(x) for x in sorted(set(map(tuple, values)))]}")
        else:
            value = _spell(name, values)
        arguments.append(f"{name}={value}")
    attributes = f'target="{example.operator}", args=[{", ".join(arguments)}], result=unknown'
    call = ", ".join([*operands, attributes, 'purity="effectful"'])
    return "\n".join(["commsat graph 1", f"world {len(ranks)}", *lines, f"checked = call({call})"])


def _spell(name: str, values: Sequence[Any]) -> str:
    """What the ranks pass for `name`, as a graph writes it. Only numbers may differ."""
    first = values[0]
    if all(isinstance(x, list | tuple) and len(x) == len(first) for x in values):
        return f"[{', '.join(_spell(name, items) for items in zip(*values, strict=True))}]"
    if all(type(x) in (int, float) for x in values):
        return repr(first) if len(set(values)) == 1 else f"{{{', '.join(map(repr, values))}}}"
    if any(x != first for x in values):
        raise Error(f"the ranks differ in `{name}`")
    if not isinstance(first, bool | str | torch.dtype | None):
        raise Error(f"`{name}` is {first!r}, which no kind of parameter takes")
    return "none" if first is None else _DTYPES.get(first) or json.dumps(first)


def _compare_types(example: Example, results: Sequence[Tensor], types: Sequence[Any]) -> None:
    for name, x, (dtype, shape) in zip(example.result_names(), results, types, strict=True):
        if (_DTYPES.get(x.dtype), list(x.shape)) != (dtype, shape):
            real = f"{_DTYPES.get(x.dtype, x.dtype)}{list(x.shape)}"
            raise Error(f"{name} is {real}, but is declared as {dtype}{shape}")


def _run(definition: Program, example: Example, ranks: _Ranks) -> Sequence[Tensor]:
    tensors = list(example.tensors().values())
    build = builder(definition.python(None), "<the definition>")
    # A definition that names no group runs with no job around it.
    build.__globals__.update(_rank=lambda world_size, members: ranks.own)
    groups = list(_process_groups(example).values())
    device = tensors[0].device if tensors else torch.device("cpu")
    return build(device, groups=groups, kernels=False)(*tensors)
