"""The table of rules, and how a call is matched to one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table

from formalera.engine.ir.spec import ANY_OPERATOR
from formalera.frontends.pytorch.aten.arrays import NoFormula

F = TypeVar("F", bound=Callable[..., Any])
# These choose a layout or an algorithm, and never a value.
_WITHOUT_EFFECT = frozenset(
    {"layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "cudnn_enable", "cudnn_enabled"}
)


@dataclass(frozen=True, slots=True)
class AtenRule:
    """Takes the schema's first argument by position, and the others by name."""

    function: Callable[..., Any]
    signature: inspect.Signature
    names: frozenset[str]
    arithmetic: bool  # Anything but a view, a copy, a cast or a fill.

    def __call__(self, schema: Any, given: Mapping[str, Any]) -> Any:
        first, *others = schema.arguments
        named = {}
        for parameter in others:
            value = given.get(parameter.name, parameter.default_value)
            if parameter.name in self.names:
                named[parameter.name] = value
            elif parameter.name not in _WITHOUT_EFFECT and value is not None and value != parameter.default_value:
                raise NoFormula(f"with `{parameter.name}`")
        try:
            self.signature.bind(None, **named)
        except TypeError:
            raise NoFormula("in this form") from None
        return self.function(given[first.name], **named)


RULES: dict[str, AtenRule] = {}  # By the operator's name, without the underscore of its in-place form.


def rule(*names: str, arithmetic: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        signature = inspect.signature(function)
        for name in names:
            assert name not in RULES, name
            RULES[name] = AtenRule(function, signature, frozenset(list(signature.parameters)[1:]), arithmetic)
        return function

    return register


def rules(functions: Mapping[str, Callable[..., Any]], *, arithmetic: bool = True) -> None:
    """A key may hold several names."""
    for names, function in functions.items():
        rule(*names.split(), arithmetic=arithmetic)(function)


def name_of(func: Any) -> str:
    """Of the operator's functional form."""
    name: str = func.overloadpacket.__name__
    if name.startswith("__"):
        return f"__{name[3:]}" if func._schema.is_mutable else name
    return name.removesuffix("_")


# The names that `--allow-torch` takes, each with the operators that its functions reach a device as.
FAMILIES = {
    "conv": "convolution convolution_backward",
    "matmul": "mm bmm mv dot addmm addmv baddbmm",
    "norm": "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update",
    "pool": " ".join(f"max_pool{n}d_with_indices avg_pool{n}d _adaptive_avg_pool{n}d" for n in (2, 3)),
    "softmax": "_softmax _log_softmax _safe_softmax",
    "reduce": "sum mean prod max min amax amin argmax argmin var std linalg_vector_norm logsumexp",
}
_ACTIVATIONS = "_prelu_kernel log_sigmoid_forward hardswish glu leaky_relu gelu masked_fill floor_divide"


@cache
def _pointwise() -> tuple[str, ...]:
    """Those that torch marks so, and the activations that it does not."""
    tagged = {name_of(f) for f in decomposition_table if torch.Tag.pointwise in getattr(f, "tags", ())}
    packets = (getattr(torch.ops.aten, name) for name in RULES if hasattr(torch.ops.aten, name))
    overloads = (getattr(packet, overload) for packet in packets for overload in packet.overloads())
    tagged |= {name_of(f) for f in overloads if torch.Tag.pointwise in f.tags}
    names = tagged.union(_ACTIVATIONS.split()).difference(FAMILIES["reduce"].split())
    return tuple(name for name in names if hasattr(torch.ops.aten, name))


def operators_named(names: Iterable[str]) -> frozenset[str]:
    """As steps are named. Raises KeyError, with a message, for what is neither a family nor an ATen operator."""
    operators: list[str] = []
    for name in (names := [*names]):
        if name != ANY_OPERATOR:
            operators += _pointwise() if name == "pointwise" else FAMILIES.get(name, name.removeprefix("aten.")).split()
    for name in operators:
        if not isinstance(getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket):
            raise KeyError(f"{name!r} is neither an ATen operator nor one of {', '.join(FAMILIES)}, pointwise and *")
    found = {f"aten.{name}{suffix}" for name in operators for suffix in ("", "_")}
    return frozenset(found | {ANY_OPERATOR}.intersection(names))
