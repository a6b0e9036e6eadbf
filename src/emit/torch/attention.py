"""Attention in emitted plans. A plan gets a copy of each definition that it needs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    offset: int | None = None,
    kernel: str = "any",
    only_output: bool = False,
) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp. With an `offset`, query i sees the keys up to i + offset."""
    if only_output and kernel == "any" and (offset is None or (offset == 0 and bias is None)):
        attend, shares = torch.nn.functional.scaled_dot_product_attention, q.shape[1] != k.shape[1]
        bias = bias if bias is None or bias.is_cpu else bias.to(q.dtype)
        return (attend(q, k, v, bias, 0.0, offset == 0, scale=scale, enable_gqa=shares),)
    bias, blocks = _attention_blocks(q, k, bias, offset)
    parts = [
        _attend(q[:, :, rows], k[:, :, keys], v[:, :, keys], bias, causal, scale, kernel)
        for rows, keys, causal in blocks
    ]
    if len(parts) == 1 and parts[0][0].shape[2] == q.shape[2]:
        return parts[0]
    wide = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide)
    log_sum = q.new_full((*q.shape[:3], 1), -math.inf, dtype=wide)
    for (rows, _, _), (part, own) in zip(blocks, parts, strict=True):
        old = log_sum[:, :, rows]
        new = torch.logaddexp(old, own)
        out[:, :, rows] = out[:, :, rows] * (old - new).exp() + part * (own - new).exp()
        log_sum[:, :, rows] = new
    return out.to(q.dtype), log_sum


def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    gradient: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    offset: int | None = None,
    kernel: str = "any",
) -> tuple[Tensor, ...]:
    bias, blocks = _attention_blocks(q, k, bias, offset)
    log_sum = log_sum if bias is None else log_sum.nan_to_num(math.nan, math.inf, 0)
    parts = []
    for rows, keys, causal in blocks:
        own = gradient[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows]
        parts.append(_attend_backward(own, log_sum[:, :, rows], bias, causal, scale, kernel))
    if len(parts) == 1 and (parts[0][0].shape, parts[0][1].shape) == (q.shape, k.shape):
        return tuple(parts[0])
    sums = [torch.zeros_like(x, dtype=log_sum.dtype) for x in (q, k, v)]
    for (rows, keys, _), part in zip(blocks, parts, strict=True):
        for total, places, term in zip(sums, (rows, keys, keys), part, strict=True):
            total[:, :, places] += term
    return tuple(total.to(q.dtype) for total in sums)


def _attention_blocks(
    q: Tensor, k: Tensor, bias: Tensor | None, offset: int | None
) -> tuple[Tensor | None, list[tuple[slice, slice, bool]]]:
    """Covers the visible scores with full rectangles and causal squares, which all kernels take."""
    queries, keys, whole = q.shape[2], k.shape[2], slice(None)
    if offset is None or offset >= keys - 1:
        return bias, [(whole, whole, False)] if queries and keys else []
    if bias is not None:
        hidden = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(offset + 1)
        return _attention_blocks(q, k, torch.where(hidden, -math.inf, bias), None)
    first, shared = min(max(-offset, 0), queries), max(offset, 0)
    side = min(queries - first, keys - shared)
    blocks = [
        (first, queries, 0, shared, False),
        (first, first + side, shared, shared + side, True),
        (first + side, queries, shared, keys, False),
    ]
    return None, [(slice(a, b), slice(c, d), e) for a, b, c, d, e in blocks if a < b and c < d]


def _attention_kernel(q: Tensor, v: Tensor, bias: Tensor | None, wanted: str) -> str:
    """The kernel that is `wanted` if it takes these operands, and otherwise one that does."""
    width, is_square = q.shape[3], q.shape[3] == v.shape[3]
    if q.is_cpu and q.numel() and is_square:
        return "cpu"
    if not q.is_cuda or not q.numel() or q.dtype == torch.float64 or width % 8 or v.shape[3] % 8:
        return "plain"
    fits = q.dtype.itemsize == 2 and bias is None and is_square and width <= 256
    if not fits or wanted == "efficient":
        return "efficient"
    return "cudnn" if wanted == "cudnn" and width <= 128 and q.shape[2] > 1 else "flash"


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, kernel: str
) -> tuple[Tensor, Tensor]:
    aten, kernel = torch.ops.aten, _attention_kernel(q, v, bias, kernel)
    q, k, v = (_rows_aligned(x) for x in (q, k, v))
    if kernel == "cpu":
        call = aten._scaled_dot_product_flash_attention_for_cpu
        results = call(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    elif kernel == "flash":
        results = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    elif kernel == "cudnn":
        call = aten._scaled_dot_product_cudnn_attention
        results = call(q, k, v, None, True, 0.0, causal, scale=scale)
    elif kernel == "efficient":
        operands = q, _for_each_head(k, q), _for_each_head(v, q), _bias_aligned(bias, q, k)
        call = aten._scaled_dot_product_efficient_attention
        results = call(*operands, True, 0.0, causal, scale=scale)
    else:
        scores = _scores(q, k, bias, causal, scale)
        total = scores.logsumexp(3, keepdim=True)
        weights = (scores - total.nan_to_num(math.nan, math.inf, 0)).exp()
        return (weights @ _for_each_head(v, q).to(weights.dtype)).to(q.dtype), total
    log_sum = results[1].flatten(2)[:, :, : q.shape[2], None]
    if bias is not None:
        log_sum = torch.where(bias.isneginf().all(3, keepdim=True), -math.inf, log_sum)
    return results[0], log_sum


def _attend_backward(
    tensors: tuple[Tensor, ...],
    log_sum: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    kernel: str,
) -> Any:
    gradient, q, k, v, out = (_rows_aligned(x) for x in tensors)
    aten, kernel = torch.ops.aten, _attention_kernel(q, v, bias, kernel)
    shared = gradient, q, k, v, out, log_sum.squeeze(3).contiguous()
    lengths, seed = (None, None, q.shape[2], k.shape[2]), q.new_zeros(2, dtype=torch.int64)
    if kernel == "cpu":
        call = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return call(*shared, 0.0, causal, attn_mask=bias, scale=scale)
    if kernel == "flash":
        call, state = aten._scaled_dot_product_flash_attention_backward, seed.view(torch.uint64)
        return call(*shared, *lengths, 0.0, causal, state, state[0], scale=scale)
    if kernel == "cudnn":
        call, unused = aten._scaled_dot_product_cudnn_attention_backward, (seed[0], seed[1], None)
        return call(*shared[:5], log_sum.contiguous(), *unused, *lengths, 0.0, causal, scale=scale)
    keys, values = _for_each_head(k, q), _for_each_head(v, q)
    if kernel == "efficient":
        padded = torch.constant_pad_nd(shared[5], [0, -q.shape[2] % 32], math.inf)
        # The kernel reads the output as it would have written it, with the heads inside each row.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        operands = gradient, q, keys, values, _bias_aligned(bias, q, k), out, padded
        call, wanted = aten._scaled_dot_product_efficient_attention_backward, [True] * 3 + [False]
        results = call(*operands, seed[0], seed[1], 0.0, wanted, causal, scale=scale)
    else:
        weights = (_scores(q, k, bias, causal, scale) - log_sum).exp()
        g, queries, keys, values, out = (x.to(weights) for x in (gradient, q, keys, values, out))
        of_scores = weights * (g @ values.mT - (g * out).sum(3, keepdim=True)) * scale
        results = of_scores @ keys, of_scores.mT @ queries, weights.mT @ g
    heads = k.shape[1], q.shape[1] // max(k.shape[1], 1)
    sums = (x if heads[1] == 1 else x.unflatten(1, heads).sum(2) for x in results[1:3])
    return tuple(x.to(q.dtype) for x in (results[0], *sums))


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ _for_each_head(k, q).to(wide).mT * scale
    bias = scores.new_full(scores.shape[2:], -math.inf).triu(1) if causal else bias
    return scores if bias is None else scores + bias


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _rows_aligned(x: Tensor) -> Tensor:
    """The kernels load whole rows in pieces of 16 bytes."""
    fits = x.stride(3) == 1 and (x.is_cpu or all(stride % 8 == 0 for stride in x.stride()[:3]))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _bias_aligned(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if bias is None:
        return None
    keys = k.shape[2]
    padded = torch.constant_pad_nd(bias.to(q.dtype).expand(-1, -1, -1, keys), [0, -keys % 16])
    return padded.contiguous()[..., :keys].expand(*q.shape[:3], keys)


def _attention_for_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """A program that was traced on a CPU may run on a device that lacks this operator."""
    if query.is_cpu:
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return attention(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    bias = attn_mask if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
    out, log_sum = _attention(query, key, value, bias, scale=scale, offset=0 if is_causal else None)
    return out, log_sum.squeeze(3).nan_to_num(math.nan, math.inf, 0)
