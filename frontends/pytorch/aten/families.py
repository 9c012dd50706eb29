"""The names that `--allow-torch` takes."""

from __future__ import annotations

from collections.abc import Iterable

import torch

# Each with the operators that its functions reach a device as.
FAMILIES = {
    "conv": "convolution convolution_backward",
    "matmul": "mm bmm mv dot addmm addmv baddbmm",
    "norm": "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training",
    "pool": " ".join(f"max_pool{n}d_with_indices avg_pool{n}d _adaptive_avg_pool{n}d" for n in (2, 3)),
    "softmax": "_softmax _log_softmax _safe_softmax",
    "reduce": "sum mean prod max min amax amin argmax argmin var std linalg_vector_norm logsumexp",
}


def operators_named(names: Iterable[str]) -> frozenset[str]:
    """As steps are named. Raises KeyError, with a message, for what is neither a family nor an ATen operator."""
    operators = [operator for name in names for operator in FAMILIES.get(name, name.removeprefix("aten.")).split()]
    for name in operators:
        if not isinstance(getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket):
            raise KeyError(f"{name!r} is neither an ATen operator nor one of {', '.join(FAMILIES)}")
    return frozenset(f"aten.{name}{suffix}" for name in operators for suffix in ("", "_"))
