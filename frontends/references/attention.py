"""Attention, for a reference whose gradients are wanted.

torch's own composite scales the query and the key each by the root of the scale. That root is rounded, so its square is
not the scale that a kernel is given.
"""

from __future__ import annotations

from typing import Any

import torch


def differentiable_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """None where the call is left to torch."""
    tensors, dtype = (query, key, value), query.dtype
    is_wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not is_wanted or attn_mask is not None or dropout_p or any(tensor.dtype != dtype for tensor in tensors):
        return None
    query, key, value = (tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in tensors)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(rows[:, None] < columns, -torch.inf)
    return torch.matmul(scores.softmax(-1), value).to(dtype)
