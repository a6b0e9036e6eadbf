"""Puts an operator's declared properties to the test on one example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from commsat._native import Error

from .example import Example


def check(example: Example, properties: Sequence[Mapping[str, Any]]) -> list[str]:
    """A property has an entry for each of its operands. Returns those that have been tried."""
    results, tried = example.run(), dict.fromkeys((each["text"] for each in properties), False)
    for each in properties:
        if each["operand"] in example.tensors():
            test = _linear if each["is_linear"] else _independent
            tried[each["text"]] |= test(example, results, each)
    for text in (text for text, is_tried in tried.items() if not is_tried):
        raise Error(
            f"this example cannot test `{text}`; give its operands, as floats if it is linear, "
            "and with at least two elements along each of its dimensions otherwise"
        )
    return [f"`{text}`" for text in tried]


def _independent(example: Example, results: list[Tensor], claim: Mapping[str, Any]) -> bool:
    tensors, is_tried = example.tensors(), False
    named = {x: tensors[x] for x in (claim["operand"], *claim["partners"]) if x in tensors}
    for dim in claim["dims"]:
        stated = f"`{claim['text']}` along dimension {dim}"
        lacking = (name for name, x in named.items() if dim >= x.ndim)
        if name := next(lacking, None):
            raise Error(f"{stated} is false: `{name}` has no such dimension")
        sizes = {name: x.shape[dim] if -dim <= x.ndim else 1 for name, x in named.items()}
        if (size := sizes[claim["operand"]]) < 2:
            continue
        if name := next((name for name in sizes if sizes[name] not in (1, size)), None):
            raise Error(f"{stated} is false: `{name}` has the size {sizes[name]} there, not {size}")
        cut = {name: x.tensor_split(2, dim) for name, x in named.items() if sizes[name] > 1}
        try:
            halves = [example.run({name: x[half] for name, x in cut.items()}) for half in (0, 1)]
            joined = [torch.cat(parts, dim) for parts in zip(*halves, strict=True)]
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise Error(f"{stated} is false: on half of the operands, {error}") from error
        example.compare(stated, results, joined)
        is_tried = True
    return is_tried


def _linear(example: Example, results: list[Tensor], claim: Mapping[str, Any]) -> bool:
    name = claim["operand"]
    x = example.tensors()[name]
    if not all(each.dtype.is_floating_point for each in (x, *results)):
        return False
    # The two terms have the size and no common sign, so that no threshold goes unnoticed.
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    first = (x.double() / 2 + noise * x.double().square().mean().sqrt() / 2).to(x.dtype)
    second = (x.double() - first.double()).to(x.dtype)
    parts = zip(example.run({name: first}), example.run({name: second}), strict=True)
    total = [(a.double() + b.double()).to(a.dtype) for a, b in parts]
    stated = f"`{claim['text']}` in `{name}`"
    example.compare(stated, results, total)
    scaled = example.run({name: (x.double() * -2).to(x.dtype)})
    example.compare(stated, scaled, [(y.double() * -2).to(y.dtype) for y in results])
    return True
