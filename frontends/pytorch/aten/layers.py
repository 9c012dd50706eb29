"""Normalisation layers and losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import torch

from formalera.domains.core.dtypes import BOOL
from formalera.domains.terms import ONE, ZERO, Term, equal, reals, select
from formalera.domains.terms.polynomials import multiply_out
from formalera.frontends.pytorch.aten import lookups, pointwise, reductions
from formalera.frontends.pytorch.aten.arrays import (
    Formula,
    Index,
    NoFormula,
    exactly,
    floating,
    require,
    tabulate,
    where,
    working,
)
from formalera.frontends.pytorch.aten.floats import in_floats, stored
from formalera.frontends.pytorch.aten.table import rule, rules
from formalera.frontends.pytorch.aten.views import put, reshaped
from formalera.frontends.standins.sizes.symbolic import term_of
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES

Optional = Formula | None
_MEAN, _SUM = 1, 2  # How a loss is reduced, if it is.


def _standardised(x: Formula, dims: Sequence[int], eps: Any) -> tuple[Formula, Formula, Formula]:
    """(x - mean) * scale, the mean and the scale."""
    mean = x.mean(dims)
    scale = (((x - mean) ** 2).mean(dims) + eps).map("rsqrt")
    return (x - mean) * scale, mean, scale


def _affine(x: Formula, weight: Optional, bias: Optional) -> Formula:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Formula, *vectors: Optional) -> list[Any]:
    return [v if v is None else reshaped(v, [*v.sizes, *[ONE] * (x.rank - 2)]) for v in vectors]


def _last(x: Formula, shape: Sequence[Any]) -> list[int]:
    dims = list(range(x.rank - len(shape), x.rank))
    for d, size in zip(dims, shape, strict=True):
        require(equal(x.sizes[d], term_of(size)), "`normalized_shape` does not match the input")
    return dims


@rule("native_layer_norm")
def _layer_norm(x: Formula, normalized_shape: Any, weight: Optional, bias: Optional, eps: Any) -> tuple[Formula, ...]:
    y, mean, scale = _standardised(x, _last(x, normalized_shape), eps)
    return _affine(y, weight, bias).to(x.dtype), mean, scale


@rule("rms_norm")
def _rms_norm(x: Formula, normalized_shape: Any, weight: Optional, eps: Any) -> Formula:
    eps = torch.finfo(TORCH_DTYPES[working(x.dtype)]).eps if eps is None else eps
    return _affine(x * ((x**2).mean(_last(x, normalized_shape)) + eps).map("rsqrt"), weight, None).to(x.dtype)


def _grouped(x: Formula, groups: Term, weight: Optional, bias: Optional, eps: Any) -> tuple[Formula, ...]:
    require(equal(x.sizes[1] % groups, 0), "the groups do not divide the channels")
    members = x.sizes[1] // groups
    split = tabulate(put(x.sizes, 1, groups, members), x.dtype, lambda at: x[[at[0], at[1] * members + at[2], *at[3:]]])
    _, *moments = _standardised(split, range(2, split.rank), eps)
    mean, scale = (reshaped(moment, [x.sizes[0], groups]) for moment in moments)

    def per_channel(moment: Formula) -> Formula:
        return tabulate(x.sizes, moment.dtype, lambda at: moment[[at[0], at[1] // members]])

    y = _affine((x - per_channel(mean)) * per_channel(scale), *_by_channel(x, weight, bias))
    return y.to(x.dtype), mean.to(x.dtype), scale.to(x.dtype)


def _by_statistics(x: Formula, dims: Sequence[int] | None, eps: Any, *vectors: Optional) -> tuple[Formula, ...]:
    """Over `dims`, or else by the running statistics."""
    weight, bias, mean, variance = _by_channel(x, *vectors)
    if dims is None:
        scale = (variance + eps).map("rsqrt")
        y = (x - mean) * scale
    else:
        y, mean, scale = _standardised(x, dims, eps)
    return _affine(y, weight, bias).to(x.dtype), mean, scale


@rule("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Formula,
    weight: Optional,
    bias: Optional,
    running_mean: Optional = None,
    running_var: Optional = None,
    training: bool = False,
    momentum: Any = None,
    eps: Any = 1e-5,
) -> tuple[Formula, ...]:
    dims = [0, *range(2, x.rank)] if training else None
    y, *moments = _by_statistics(x, dims, eps, weight, bias, running_mean, running_var)
    return y, *(reshaped(moment, [x.sizes[1]]) for moment in moments)


@rule("instance_norm")
def _instance_norm(
    x: Formula,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    use_input_stats: bool,
    momentum: Any,
    eps: Any,
) -> Formula:
    dims = range(2, x.rank) if use_input_stats else None
    return _by_statistics(x, dims, eps, weight, bias, running_mean, running_var)[0]


def running_statistics(given: Mapping[str, Any]) -> dict[str, Formula]:
    """What a batch or instance norm with these arguments leaves in `running_mean` and `running_var`."""
    per_instance = given.get("use_input_stats")
    if not (per_instance or given.get("training")) or given.get("running_mean") is None:
        return {}
    x, momentum = given["input"], given["momentum"]
    dims = [*([] if per_instance else [0]), *range(2, x.rank)]
    count, mean = multiply_out(x.sizes[d] for d in dims), x.mean(dims)
    moments = {"running_mean": mean, "running_var": ((x - mean) ** 2).sum(dims) / exactly(count - 1)}
    found = {}
    for name, moment in moments.items():
        old, new = given[name], reshaped(moment.mean([0]) if per_instance else moment, [x.sizes[1]])
        found[name] = (old * (1 - momentum) + new * momentum).to(old.dtype)
    return found


def _reduced(losses: Formula, reduction: int, like: Formula) -> Formula:
    dims = range(losses.rank)
    losses = stored(losses, floating(like)) if reduction in (_MEAN, _SUM) else losses
    return {_MEAN: losses.mean, _SUM: losses.sum}.get(reduction, lambda *_: losses)(dims, False).to(floating(like))


def _picked(x: Formula, target: Formula, weight: Optional, ignored: Any) -> tuple[Formula, Formula]:
    """The loss of each target before it is reduced, and its weight."""
    axis = min(1, x.rank - 1)
    for own, other in zip(put(x.sizes, axis), target.sizes, strict=True):
        require(equal(own, other), "the targets do not match the input's shape")
    counts = tabulate(target.sizes, BOOL, lambda at: ~equal(target[at], term_of(ignored)))

    def share(at: Index) -> Term:
        return select(counts[at], ONE if weight is None else lookups.looked_up(weight, [target[at]], [0]), ZERO)

    shares = tabulate(target.sizes, x.dtype, share)
    chosen = tabulate(
        target.sizes, x.dtype, lambda at: lookups.looked_up(x, [*at[:axis], target[at], *at[axis:]], [axis])
    )
    return where(counts, -chosen if weight is None else -chosen * shares, 0), shares


def _weighted(losses: Formula, shares: Formula, reduction: int) -> tuple[Formula, Formula]:
    dims = range(losses.rank)
    total = shares.sum(dims, False)
    return losses.sum(dims, False) / total if reduction == _MEAN else _reduced(losses, reduction, losses), total


@rule("nll_loss_forward", "nll_loss2d_forward")
def _likelihood(
    x: Formula, target: Formula, weight: Optional, reduction: int, ignore_index: Any
) -> tuple[Formula, ...]:
    return tuple(part.to(x.dtype) for part in _weighted(*_picked(x, target, weight, ignore_index), reduction))


@rule("cross_entropy_loss")
def _cross_entropy(
    x: Formula, target: Formula, weight: Optional, reduction: int, ignore_index: Any, label_smoothing: float
) -> Formula:
    axis = min(1, x.rank - 1)
    logs, classes = stored(reductions.log_softmax(x, axis), x.dtype), exactly(x.sizes[axis])
    scaled = _affine(logs, _by_channel(x, weight)[0], None)
    if target.dtype.is_float:
        target = target * (1 - label_smoothing) + label_smoothing / classes if label_smoothing else target
        return _reduced(-stored(scaled * target, x.dtype).sum([axis], False), reduction, x)
    losses, shares = _picked(logs, target, weight, ignore_index)
    if label_smoothing:
        spread = where(pointwise.same(target, ignore_index), 0, -scaled.sum([axis], False))
        losses = losses * (1 - label_smoothing) + spread * label_smoothing / classes
    return _weighted(losses, shares, reduction)[0].to(x.dtype)


def _huber(x: Formula, target: Formula, delta: Any, scale: Any) -> Formula:
    gap = (x - target).map(reals.absolute)
    if not delta:
        return gap
    return where(pointwise.less(gap, delta), 0.5 * (x - target) ** 2 / scale, (gap - 0.5 * delta) * (delta / scale))


@rule("kl_div")
def _divergence(x: Formula, target: Formula, reduction: int, log_target: bool) -> Formula:
    kept = partial(stored, dtype=floating(x, target))
    if log_target:
        return _reduced(kept(target.map("exp")) * kept(target - x), reduction, x)
    own = where(pointwise.same(target, 0), 0, target * target.map("log"))
    return _reduced(kept(own) - kept(target * x), reduction, x)


@rule("pairwise_distance")
def _distance(x1: Formula, x2: Formula, p: float, eps: float, keepdim: bool = False) -> Formula:
    kept = partial(stored, dtype=floating(x1, x2))
    return reductions.norm(kept(kept(x1 - x2) + eps), p, -1, keepdim).to(floating(x1, x2))


@rule("triplet_margin_loss")
def _triplet(
    anchor: Formula, positive: Formula, negative: Formula, margin: Any, p: Any, eps: Any, reduction: int
) -> Formula:
    gap = _distance(anchor, positive, p, eps) - _distance(anchor, negative, p, eps)
    return _reduced(pointwise.maximum(gap + margin, 0), reduction, anchor)


@rule("binary_cross_entropy_with_logits")
def _logistic(x: Formula, target: Formula, weight: Optional, pos_weight: Optional, reduction: int) -> Formula:
    if pos_weight is not None:
        raise NoFormula("with `pos_weight`")
    kept = partial(stored, dtype=floating(x))
    actual = kept(kept(1 - target) * x) - kept(pointwise.log_sigmoid(x))
    return _reduced(_affine(in_floats(actual, x.map("exp").map("log1p") - x * target), weight, None), reduction, x)


def _first_result(function: Callable[..., tuple[Formula, ...]]) -> Callable[..., Formula]:
    return wraps(function)(lambda x, **named: function(x, **named)[0])


rules(
    {
        "layer_norm": _first_result(_layer_norm),
        "group_norm": lambda x, num_groups, weight, bias, eps: _grouped(x, term_of(num_groups), weight, bias, eps)[0],
        "native_group_norm": lambda x, weight, bias, N, C, HxW, group, eps: _grouped(
            x, term_of(group), weight, bias, eps
        ),
        "batch_norm": _first_result(_batch_norm),
        "nll_loss nll_loss_nd": _first_result(_likelihood),
        "mse_loss": lambda x, target, reduction: _reduced((x - target) ** 2, reduction, x),
        "l1_loss": lambda x, target, reduction: _reduced((x - target).map(reals.absolute), reduction, x),
        "smooth_l1_loss": lambda x, target, reduction, beta: _reduced(_huber(x, target, beta, beta), reduction, x),
        "huber_loss": lambda x, target, reduction, delta: _reduced(_huber(x, target, delta, 1), reduction, x),
    }
)
