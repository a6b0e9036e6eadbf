"""One call of an operator: its arguments, its results, and how those compare with others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode

from commsat._declared import Declaration
from commsat._native import Error

# The types in a schema that each kind of parameter can stand for.
_TYPES = {
    "tensor": ("Tensor",),
    "written": ("Tensor",),
    "integer": ("int", "SymInt"),
    "integers": ("List[int]", "List[SymInt]"),
    "number": ("float", "number"),
    "bool": ("bool",),
    "string": ("str",),
    "group": ("str",),
    "dtype": ("ScalarType",),
}


def compare_schema(operator: OpOverload, declaration: Declaration) -> None:
    schema = operator._schema
    names, declared = [x.name for x in schema.arguments], list(declaration.parameters)
    if names != declared:
        raise Error(f"its parameters are ({', '.join(names)}), not ({', '.join(declared)})")
    for parameter, kind in zip(schema.arguments, declaration.parameters.values(), strict=True):
        name, real = parameter.name, str(parameter.real_type)
        if real.startswith("Optional["):
            real = real.removeprefix("Optional[").removesuffix("]")
        if real not in _TYPES[kind]:
            raise Error(f"`{name}` has the type {real}, but is declared as `{kind}`")
        if parameter.is_write != (kind == "written"):
            does, is_not = ("writes", "is not") if parameter.is_write else ("only reads", "is")
            raise Error(f"its schema says that it {does} `{name}`, which {is_not} `written`")
        if parameter.kwarg_only:
            raise Error(f"`{name}` is keyword-only, but a plan passes all arguments by position")
    if any(x.alias_info and not x.is_write for x in schema.returns):
        raise Error("it returns a view of an operand, which no declaration can describe")
    if (returns := sum(not x.alias_info for x in schema.returns)) != declaration.returns:
        raise Error(f"it returns {returns} tensors, not {declaration.returns}")


@dataclass(frozen=True)
class Example:
    operator: OpOverload
    declaration: Declaration
    arguments: Mapping[str, Any]
    """Those that were given, by name."""
    tolerance: float | None

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, Tensor)}

    def result_names(self) -> list[str]:
        written = [x for x in self.declaration.of_kind("written") if x in self.tensors()]
        return [
            *(f"result {n}" for n in range(self.declaration.returns)),
            *map("`{}`".format, written),
        ]

    def run(self, changed: Mapping[str, Tensor] | None = None) -> list[Tensor]:
        """What it returns and then what it writes, with some tensors `changed`."""
        given = {**self.tensors(), **(changed or {})}
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in given.items()}
        returned = self.operator(**{**self.arguments, **copies})
        for name in self.declaration.of_kind("tensor"):
            if name in given and not _is_identical(copies[name], given[name]):
                raise Error(f"it changes `{name}`, though its schema says that it does not")
        written = [copies[x] for x in self.declaration.of_kind("written") if x in copies]
        return self._new(returned) + written

    def compare_fake(self, results: Sequence[Tensor]) -> None:
        """`torch.compile` learns the results' types from the fake implementation alone."""
        try:
            with FakeTensorMode() as mode:
                fakes = {name: mode.from_tensor(x) for name, x in self.tensors().items()}
                returned = self.operator(**{**self.arguments, **fakes})
        except Exception as error:
            raise Error(f"it has no fake implementation that works: {error}") from error
        for name, fake, x in zip(self.result_names(), self._new(returned), results, strict=False):
            if (fake.dtype, fake.shape) != (x.dtype, x.shape):
                kinds = (f"{y.dtype} {list(y.shape)}" for y in (fake, x))
                raise Error(f"its fake implementation makes {name} {', not '.join(kinds)}")

    def _new(self, returned: Any) -> list[Tensor]:
        """Those of the returned tensors that are not written operands."""
        returned = returned if isinstance(returned, tuple) else (returned,)
        kinds = zip(returned, self.operator._schema.returns, strict=False)
        results = [x for x, kind in kinds if not kind.alias_info]
        if not all(isinstance(x, Tensor) for x in results):
            raise Error("it returns something that is not a tensor")
        return results

    def compare(
        self, claim: str, got: Sequence[Tensor], wanted: Sequence[Tensor], is_exact: bool = False
    ) -> None:
        """`wanted` is what the results would be if the `claim` were true."""
        for name, x, y in zip(self.result_names(), got, wanted, strict=True):
            if (x.dtype, x.shape) != (y.dtype, y.shape):
                kinds = (f"{z.dtype} {list(z.shape)}" for z in (x, y))
                raise Error(f"{claim} is false: {name} is {', not '.join(kinds)}")
            allowed = _usual_tolerance(x.dtype) * (not is_exact)
            allowed = allowed if self.tolerance is None else self.tolerance
            if (error := _relative_error(x, y, name)) > allowed:
                raise Error(
                    f"{claim} is false: {name} has a relative error of {error:.1e}, "
                    f"and {allowed:.1e} is allowed"
                )


def _usual_tolerance(dtype: torch.dtype) -> float:
    """A few roundings. A wide result may come from a long sum, or by way of f32."""
    return max(3 * torch.finfo(dtype).eps, 2e-5) if dtype.is_floating_point else 0.0


def _is_identical(x: Tensor, y: Tensor) -> bool:
    return bool(torch.equal(*(z.contiguous().flatten().view(torch.uint8) for z in (x, y))))


def _relative_error(got: Tensor, wanted: Tensor, name: str) -> float:
    if not got.dtype.is_floating_point and torch.equal(got, wanted):
        return 0.0
    got, wanted = got.cpu().double(), wanted.cpu().double()
    is_finite = wanted.isfinite()
    if not torch.allclose(got[~is_finite], wanted[~is_finite], equal_nan=True):
        return float("inf")
    if not is_finite.any():
        raise Error(f"{name} has no finite element on this example, which so shows nothing")
    gap = float((got - wanted)[is_finite].norm().nan_to_num(float("inf"), float("inf")))
    scale = float(wanted[is_finite].norm())
    return gap / scale if scale else gap and float("inf")
