"""The table of rules, and how a call is matched to one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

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
            _signature(self.function).bind(None, **named)
        except TypeError:
            raise NoFormula("in this form") from None
        return self.function(given[first.name], **named)


RULES: dict[str, AtenRule] = {}  # By the operator's name, without the underscore of its in-place form.
_SIGNATURES: dict[Any, inspect.Signature] = {}


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return _SIGNATURES.get(function) or _SIGNATURES.setdefault(function, inspect.signature(function))


def rule(*names: str, arithmetic: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            assert name not in RULES, name
            RULES[name] = AtenRule(function, frozenset(list(_signature(function).parameters)[1:]), arithmetic)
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
