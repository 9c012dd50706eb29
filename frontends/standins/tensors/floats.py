"""A float that host code reads from a tensor. It stays on the stand-in device, so the Plan holds for every value."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from formalera.engine.ir.plan import Compute
from formalera.frontends.standins.base.questions import Sealed
from formalera.frontends.standins.base.recording import active_recording, is_users, refuse
from formalera.frontends.standins.base.shown import text_is_only_shown
from formalera.frontends.standins.sizes.symbolic import throughout

_OPERATIONS = ("add", "sub", "mul", "div", "truediv", "true_divide", "rsub", "lt", "le", "gt", "ge", "eq", "ne")
# In these, a tensor of no dimensions does what a number does.
_TAKE_A_TENSOR = frozenset({*_OPERATIONS, "clamp", "clamp_min", "clamp_max", "fill", "setitem", "masked_fill"})


class ReadFloat(Sealed):
    """Python's arithmetic on it is recorded as torch's, in float64. A test of it is a test of a tensor."""

    def __init__(self, tensor: torch.Tensor, span: tuple[float, float] | None = None) -> None:
        self.tensor = tensor  # It has no dimensions, and nothing writes it again.
        self.span = span  # Of an argument that may be any float in a range.

    def then(self, operation: Callable[..., torch.Tensor], *others: Any) -> ReadFloat:
        return ReadFloat(operation(self.tensor.double(), *(_operand(other) for other in others)))

    def or_raises(self, operation: Callable[[torch.Tensor], torch.Tensor]) -> ReadFloat:
        """The operation is one step, which the engine has to keep within its domain."""
        if _may_be_caught():
            refuse("inside `try` or `with`, arithmetic that may raise on a float from `.item()` is not modelled")
        result, steps = self.then(operation), active_recording().steps
        assert isinstance(steps[-1], Compute)
        steps[-1] = replace(steps[-1], raises=True)
        return result

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """It makes torch accept this as an operand. During a call, the tracer comes first."""
        _refuse()

    def __bool__(self) -> bool:
        return bool(throughout(operator.ne, self.span, (0,)) or self.tensor)

    def __neg__(self) -> ReadFloat:
        return self.then(operator.neg)

    def __abs__(self) -> ReadFloat:
        return self.then(operator.abs)

    def __pow__(self, exponent: Any) -> ReadFloat:
        """With a fraction, Python would give a complex number."""
        if type(exponent) is not int:
            _refuse()
        return self.then(torch.pow, exponent) if exponent in (0, 1) else self.or_raises(lambda x: x.pow(exponent))

    def __format__(self, specification: str) -> str:
        return format(0.0, specification) if text_is_only_shown() else _refuse()

    def __repr__(self) -> str:
        return format(self, "")


def _may_be_caught() -> bool:
    """Whether an exception here may lead on to code that the trace does not reach."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not active_recording().entry:
        if is_users(frame.f_globals) or frame.f_globals.get("__name__") == "contextlib":
            handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
            if any(handler.start <= frame.f_lasti < handler.end for handler in handlers):
                return True
        frame = frame.f_back
    return False


def _refuse(*args: Any) -> NoReturn:
    refuse("this use of a float that `.item()` reads is not modelled")


def _operand(number: Any) -> Any:
    return number.tensor.double() if type(number) is ReadFloat else number


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | ReadFloat | torch.SymInt | torch.SymFloat)


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[[ReadFloat, Any], Any]:
    def method(number: ReadFloat, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        divisor = 1 if operation is not operator.truediv else number if reflected else other
        if type(divisor) is ReadFloat:
            divisor.or_raises(torch.reciprocal)
        elif divisor == 0:
            raise ZeroDivisionError("float division by zero")
        return number.then((lambda a, b: operation(b, a)) if reflected else operation, other)

    return method


def _comparison(relation: Callable[[Any, Any], Any]) -> Callable[[ReadFloat, Any], Any]:
    def method(number: ReadFloat, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        outcome = throughout(relation, number.span, (other,)) if type(other) in (int, float) else None
        return bool(number.then(relation, other)) if outcome is None else outcome

    return method


for _name in ("add", "sub", "mul", "truediv"):
    setattr(ReadFloat, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(ReadFloat, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(ReadFloat, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("hash", "index", "int", "float", "round", "trunc", "floor", "ceil", "array"):
    setattr(ReadFloat, f"__{_name}__", _refuse)


def as_operands(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a torch call, with a tensor for each such float. Beside half precision, torch would round it."""
    first, plain = args[0] if args else None, name.strip("_")
    is_known = plain in _TAKE_A_TENSOR or (name.startswith(("__r", "__i")) and plain[1:] in _TAKE_A_TENSOR)
    if not (is_known and isinstance(first, torch.Tensor) and first.is_meta):
        _refuse()
    if first.dtype not in (torch.float32, torch.float64):
        _refuse()
    converted: tuple[Any, dict[str, Any]] = tree_map_only(ReadFloat, lambda x: x.tensor.to(first.dtype), (args, kwargs))
    return converted


def as_tensor(number: ReadFloat, dtype: torch.dtype | None = None, device: Any = None, **others: Any) -> torch.Tensor:
    """As `torch.tensor`, where `device` names the stand-in."""
    if others or device != number.tensor.device or not (dtype is None or dtype.is_floating_point):
        _refuse()
    return number.tensor.to(dtype or torch.get_default_dtype(), copy=True)
