"""Makes Python treat symbolic numbers as it treats plain ones.

A builtin such as `len` or `int` must return a plain number, which would pin a size to one value, and
`isinstance` would tell the two apart. So each module of the user's gets substitutes while it runs.
"""

from __future__ import annotations

import builtins
import math
import operator
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy
import torch
import triton

from formalera.domains.core.limits import LIMITS
from formalera.frontends.standins.base import questions
from formalera.frontends.standins.base.patching import ABSENT, Patch, exchange, patched
from formalera.frontends.standins.base.recording import (
    ACTIVE,
    Recording,
    here,
    in_host_code,
    is_users,
    one_line,
    package_of,
    refuse,
)
from formalera.frontends.standins.base.shown import is_filling_in, text_is_only_shown
from formalera.frontends.standins.environment import autograd, outside
from formalera.frontends.standins.environment.amounts import Amount
from formalera.frontends.standins.environment.device import ANSWERING_PATCHES
from formalera.frontends.standins.environment.state import HostState
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, SizeNode, as_at_example, node_of, pinned, wrap
from formalera.frontends.standins.tensors.floats import ReadFloat
from formalera.frontends.standins.tensors.readings import UNREAD

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_CHARACTERS = (0, 0xD800, 0xE000, 0x110000)  # `%c` fails outside two ranges, and asks for its number as `%f` does.
_NEED_A_GPU = ("torch.cuda", "torch.accelerator", "torch._dynamo", "triton.backends", "formalera.domains")
# Pure functions behind an `lru_cache`, whose key would pin every size.
_KEYED_BY_SHAPE = {("einops.einops", "_reconstruct_from_shape")}
_ABOUT_A_STAND_IN = re.compile(
    r"\b(SymInt|SymFloat|SymBool|DataPointer|Amount|ReadFloat|ValueList|HostCopy|_Lazy)\b|'SizeNode'"
)


def _bit_length(n: Any) -> int:
    length = int(node_of(n).hint).bit_length()
    size = n if n >= 0 else -n
    as_at_example(bool((1 << length) // 2 <= size < 1 << length))
    return length


def _substitute_type(real: type, convert: Callable[..., Any]) -> Any:
    class Substitute(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not substitute:
                refuse(f"a subclass of `{real.__name__}` that is defined during the call is not modelled")
            special = args and not kwargs and (len(args) == 1 or real is range)
            return convert(*args) if special else real(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return _isinstance(value, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    attributes = {"__module__": "builtins", "__wrapped__": real, "dtype": numpy.dtype(real)}
    substitute = Substitute(real.__name__, () if real is range else (real,), attributes)
    return substitute


def _as_integer(value: Any) -> Any:
    """In a reference, Python's conversion of a tensor would insist on a plain number."""
    is_read = isinstance(value, torch.Tensor) and (recording := ACTIVE.get()) and recording.is_reference
    return value.__index__() if is_read and not value.is_floating_point() else value


def _length(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dim():
        return value.shape[0]
    return value.length if hasattr(type(value), "stands_for") else len(value)


def _range(*args: Any) -> Any:
    """Relies on the number of trips, and not on the bounds."""
    args = tuple(map(_as_integer, args))
    if (recording := ACTIVE.get()) and recording.loops and (passes := recording.loops(*args)):
        return passes
    if not any(isinstance(arg, torch.SymInt) for arg in args):
        return range(*args)
    range(*(node_of(arg).hint for arg in args))  # Raises what Python would.
    start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    if not stride > 0:
        raise ValueError("range() arg 3 must not be zero")
    trips = 0 if span <= 0 else 1 if span <= stride else pinned((span + stride - 1) // stride)
    if isinstance(start, torch.SymInt) or isinstance(step, torch.SymInt):
        return tuple(start + trip * step if trip else start for trip in range(trips))
    return range(start, start + trips * step, step)


def _isinstance(value: Any, kinds: Any) -> bool:
    value = value.value if type(value) is Amount else 0.0 if type(value) is ReadFloat else value
    return isinstance(_PLAIN[type(value)](), kinds) if type(value) in _PLAIN else isinstance(value, kinds)


def _type(value: Any) -> Any:
    real = float if type(value) is ReadFloat else _PLAIN.get(type(value), type(value))
    real = getattr(real, "stands_for", real)
    return _SUBSTITUTES.get(id(real), real)


def _extreme(real: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return real(*args, **kwargs)
        values = args if len(args) > 1 else tuple(args[0])
        whole = values and all(type(value) in (int, torch.SymInt) for value in values)
        return reduce(lambda a, b: wrap(symbolic(node_of(a), node_of(b))), values) if whole else real(values)

    return extreme


def _math_function(name: str) -> Callable[..., Any]:
    def function(x: Any, *rest: Any) -> Any:
        if type(x) is ReadFloat and not rest:
            return x.or_raises(getattr(torch, name))
        symbolic = isinstance(x, SYMBOLIC) and not rest
        return wrap(node_of(x).function(name)) if symbolic else getattr(math, name)(x, *rest)

    return function


def _pow(x: Any, y: Any) -> Any:
    return wrap(node_of(x).float_pow(node_of(float(y)))) if isinstance(x, SYMBOLIC) else math.pow(x, y)


_MATH = ModuleType("math")
_MATH_FUNCTIONS = {"pow": _pow, **{name: _math_function(name) for name in ("sqrt", "log", "log2", "exp")}}
vars(_MATH).update(vars(math), **_MATH_FUNCTIONS)


def _number_type(real: type, symbolic: Callable[[SizeNode], SizeNode]) -> Any:
    def convert(x: Any) -> Any:
        if real is float and (type(x) is ReadFloat or (isinstance(x, torch.Tensor) and x.is_floating_point())):
            return x if type(x) is ReadFloat else x.item()
        x = _as_integer(x)
        x = x.item() if real is int and isinstance(x, torch.Tensor) and not x.is_floating_point() else x
        return x.then(real) if type(x) is Amount else wrap(symbolic(node_of(x))) if type(x) in _PLAIN else real(x)

    return _substitute_type(real, convert)


_TYPES = {
    "int": _number_type(int, lambda node: node.trunc()),
    "float": _number_type(float, lambda node: node.sym_float()),
    "range": _substitute_type(range, _range),
    "type": _substitute_type(type, _type),
}
_SUBSTITUTES: dict[int, Any] = {
    id(math): _MATH,
    **{id(getattr(math, name)): function for name, function in _MATH_FUNCTIONS.items()},
    **{id(getattr(builtins, name)): substitute for name, substitute in _TYPES.items()},
    id(isinstance): _isinstance,
    id(len): _length,
    id(min): _extreme(min, lambda a, b: a.sym_min(b)),
    id(max): _extreme(max, lambda a, b: a.sym_max(b)),
    **outside.SUBSTITUTES,
    # For a module that took one of these by name before any patch was in place.
    **{id(getattr(owner, name)): new for owner, name, new in (*ANSWERING_PATCHES, *outside.CALL_PATCHES)},
}
SUBSTITUTE_IDS = frozenset(map(id, _SUBSTITUTES.values()))


def real_type(value: Any) -> Any:
    """Undoes the substitution of a type, for a library that is handed one."""
    return value.__wrapped__ if any(value is substitute for substitute in _TYPES.values()) else value


def _by_value(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: operation(*map(pinned, args))


def _format(number: Any, specification: str) -> str:
    """The message of a failed check on values is trusted for nothing, so a size in it need not be pinned."""
    recording = ACTIVE.get()
    in_message = recording and recording.doubt and recording.doubt.message.startswith(UNREAD)
    is_shown = in_message or (not specification.endswith("c") and text_is_only_shown())
    return format(node_of(number).shown() if is_shown else pinned(number), specification)


def _conversion(kind: type, name: str) -> Patch:
    """`%d` asks for a plain number in the way that an index does."""
    real = getattr(kind, name)

    def convert(number: Any) -> Any:
        is_shown = in_host_code() and is_filling_in(sys._getframe(1))
        for end in _CHARACTERS if is_shown and name == "__index__" else ():
            bool(number < end)
        return getattr(node_of(number).shown(), name)() if is_shown else real(number)

    return kind, name, convert


_next_power_of_2 = triton.next_power_of_2.fn


def _power_above(n: Any) -> Any:
    if isinstance(n, torch.SymInt) and 0 < n <= 1 << 64:
        return 1 << _bit_length(n - 1)
    return _next_power_of_2(pinned(n))


def _hold(number: Any, node: SizeNode) -> None:
    vars(number).update(node=node, call=ACTIVE.get())


def _held(number: Any) -> SizeNode:
    """A number kept from an earlier call is right only at that call's sizes, so other sizes are traced anew."""
    node: SizeNode = vars(number)["node"]
    if vars(number).get("call") not in (None, ACTIVE.get()):
        node.value()
    return node


NUMBER_PATCHES: list[Patch] = [
    *((kind, "node", property(_held, _hold)) for kind in SYMBOLIC),
    (torch.SymInt, "bit_length", _bit_length),
    (torch.SymInt, "__hash__", _by_value(hash)),
    (torch.SymInt, "__invert__", lambda n: -1 - n),
    (torch.SymInt, "__divmod__", lambda n, d: (n // d, n % d)),
    (torch.SymInt, "__rdivmod__", lambda d, n: (n // d, n % d)),
    (torch.SymInt, "__round__", lambda n, digits=None: n if digits is None else round(pinned(n), digits)),
    *((kind, "__format__", _format) for kind in SYMBOLIC),
    *(_conversion(torch.SymInt, name) for name in ("__int__", "__index__")),
    *(_conversion(torch.SymFloat, name) for name in ("__int__", "__float__")),
    # torch takes the floor of a rounded quotient, which is not Python's rule.
    (torch.SymFloat, "__floordiv__", _by_value(operator.floordiv)),
    (torch.SymFloat, "__rfloordiv__", _by_value(lambda d, n: n // d)),
    (torch.SymFloat, "__pow__", _pow),
    (torch.SymFloat, "__rpow__", _by_value(lambda exponent, base: base**exponent)),
]


def _attribute(number: Any, name: str) -> Any:
    is_asked = name == "__class__" and is_users(sys._getframe(1).f_globals)
    return _type(number) if is_asked else object.__getattribute__(number, name)


# With these, code may tell a symbolic number from a plain one, and yet run the same instructions for both.
_REFLECTIVE = re.compile(r"__(?!init__)\w+__|(get|has)attr|attrgetter|methodcaller|dir|vars|id|callable")


SUBSTITUTE_IDS = frozenset(map(id, _SUBSTITUTES.values()))


class Substitutions:
    """Watches which of the user's functions run, and gives their modules the substitutes."""

    def __init__(self, recording: Recording, state: HostState | None = None, more: Mapping[int, Any] = {}) -> None:
        self._recording, self._state = recording, state
        self._substitutes = {**_SUBSTITUTES, **more} if more else _SUBSTITUTES
        self._seen: set[tuple[CodeType, int]] = set()
        self._undo: list[Patch] = []
        self._is_lifted = False
        # Each instruction of the user's code that has run, by its code and offset. None once there are too many.
        self.route: list[tuple[CodeType, int]] | None = [] if state else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        tracer = sys.gettrace()
        self._undo.append(exchange(triton.next_power_of_2, "fn", _power_above))
        try:
            with patched(NUMBER_PATCHES):
                sys.settrace(self._on_call)
                yield
                self._check_is_watching()
        finally:
            sys.settrace(tracer)
            while self._undo:
                exchange(*self._undo.pop())

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """A kernel shares its globals with the host code, and must be read with the real ones."""
        self._check_is_watching()
        sys.settrace(None)
        try:
            with patched([*reversed(self._undo), (self, "_is_lifted", True)]):
                yield
        finally:
            sys.settrace(self._on_call)

    def _check_is_watching(self) -> None:
        """Python drops a trace function that raises, as one does at the limit of recursion."""
        if sys.gettrace() != self._on_call and not self._is_lifted:
            refuse("code that runs out of stack, or sets a trace function, is not modelled")

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        namespace = frame.f_globals
        if not is_users(namespace):
            return None
        if (frame.f_code, id(namespace)) not in self._seen:
            if self._is_importing(frame):
                return None
            self._seen.add((frame.f_code, id(namespace)))
            self._recording.packages.add(package_of(namespace))
            names = frame.f_code.co_names
            if self._state:
                self._state.watch(frame.f_code, namespace)
                questions.recall(namespace)
                autograd.ask_what_is_named(frame.f_code, self._recording)
            if any(map(_REFLECTIVE.fullmatch, names)):
                self.route = None
                self._undo += [exchange(kind, "__getattribute__", _attribute) for kind in SYMBOLIC]
            # The types come together, so that `type(n) is int` stays true.
            for name in {*names, *(() if _TYPES.keys().isdisjoint(names) else _TYPES)}:
                substitute = self._substitutes.get(id(namespace.get(name, frame.f_builtins.get(name, ABSENT))))
                if (namespace.get("__name__"), name) in _KEYED_BY_SHAPE:
                    substitute = getattr(namespace.get(name), "__wrapped__", None)
                if substitute is not None:
                    self._undo.append(exchange(namespace, name, substitute))
        frame.f_trace_lines = frame.f_trace_opcodes = self.route is not None
        return self._on_event

    def _is_importing(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._recording.entry:
            if frame.f_code.co_name == "_find_and_load":
                return True
            frame = frame.f_back
        return False

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Sees each exception before the wrapper can catch it."""
        if self.route is None or len(self.route) >= LIMITS.route_steps:
            self.route, frame.f_trace_lines, frame.f_trace_opcodes = None, False, False
        elif frame.f_code.co_names != ("_tuple_new",):  # The tracer's own named tuples look like the user's code.
            self.route.append((frame.f_code, frame.f_lasti))
        if event == "exception" and isinstance(argument[1], Exception):
            text = " ".join(part for part in argument[1].args if isinstance(part, str))
            raiser = [frame, *(inner for inner, _ in traceback.walk_tb(argument[2]))][-1].f_globals.get("__name__", "")
            if _ABOUT_A_STAND_IN.search(text) or raiser.startswith(_NEED_A_GPU):
                reason = f"this is not modelled on the stand-in device ({one_line(text, 160)})"
                self._recording.note("unsupported", reason, here())
        return self._on_event
