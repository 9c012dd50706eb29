"""The calls behind a run's launches: which function made each, from what, and what its result was compared with."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from formalera.frontends.recording.comparisons import pairs_in
from formalera.frontends.recording.draws import ValueSource
from formalera.frontends.recording.provenance import Deed, Provenance, leading_to
from formalera.frontends.recording.tensors import TensorMarks, unwatched
from formalera.frontends.standins.base.recording import ACTIVE, is_users
from formalera.frontends.standins.tensors.memory import DTYPES, tensors_in


class SeenTensor(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    layout: str = ""  # This and `theory` are as `--arg` writes them.
    ends: tuple[int, ...] = ()  # Of an integer tensor's values, if they are known.
    theory: str = ""


class Undescribed(NamedTuple):
    what: str


@dataclass(eq=False)
class SeenCall:
    function: Any  # A plain function.
    arguments: dict[str, Any]  # Each a SeenTensor, a literal or Undescribed.
    defaults: frozenset[str]  # Those that have their default values.
    mutates: tuple[str, ...] = ()
    reference: Any = None
    results: frozenset[Deed] = frozenset()
    launches: set[Deed] = field(default_factory=set)

    @property
    def explicit(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name not in self.defaults}

    def fits(self, call: SeenCall) -> bool:
        """Whether `verify` would give this reference the arguments that it had, from those of the call."""
        given, shared = call.explicit, call.explicit.keys() & self.arguments.keys()
        by_name = self.explicit.keys() <= shared and all(self.arguments[name] == given[name] for name in shared)
        return by_name or [*self.explicit.values()] == [*given.values()] == [*self.arguments.values()][: len(given)]


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    return type(value) in (type(None), bool, int, str) or (type(value) is float and value - value == 0)


def _layout(tensor: torch.Tensor) -> str | None:
    if tensor.is_contiguous():
        return ""
    if tensor.dim() > 1 and tensor.mT.is_contiguous():
        return ":transposed"
    has_rows = tensor.dim() > 1 and tensor.stride(-1) == 1 and tensor.stride(-2) > tensor.shape[-1]
    is_even = all(tensor.stride(d) == tensor.stride(d + 1) * tensor.shape[d + 1] for d in range(tensor.dim() - 2))
    return ":strided" if has_rows and is_even else None


def _function_of(frame: FrameType) -> FunctionType | None:
    """If a targets file could name it."""
    found = frame.f_globals.get(frame.f_code.co_qualname)
    if not (isinstance(found, FunctionType) and is_users(frame.f_globals)):
        return None
    inner = inspect.unwrap(found)
    is_plain = not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
    return inner if is_plain and getattr(inner, "__code__", None) is frame.f_code else None


class CallWatch(Provenance):
    def __init__(self, marks: TensorMarks) -> None:
        super().__init__(marks.valueless)
        self._marks, marks.provenance, marks.on_comparison = marks, self, self._compare
        self.launching: list[SeenCall] = []
        self.left_out = Counter[str]()  # Launches and calls, by the reason.
        self._functions: dict[CodeType, FunctionType | None] = {}
        self._stack: list[tuple[FrameType, SeenCall, dict[str, tuple[torch.Tensor, Deed]]]] = []
        self._returned: list[SeenCall] = []  # In the running test.
        self._test_files: Container[str] = ()

    @contextmanager
    def watching(self, test_files: Container[str], test: CodeType | None) -> Iterator[None]:
        self._test_files, before = test_files, sys.getprofile()
        self._functions |= {test: None} if test else {}
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(before)
            for call in self._returned:
                call.results, call.launches = frozenset(), set()
            self._stack, self._returned = [], []
            self.end_test()

    def _event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            if frame.f_code not in self._functions:
                self._functions[frame.f_code] = _function_of(frame)
            if (function := self._functions[frame.f_code]) and ACTIVE.get() is None:
                self._enter(frame, function)
        elif event == "return" and self._stack and self._stack[-1][0] is frame:
            _, call, before = self._stack.pop()
            with unwatched():
                call.mutates = tuple(name for name, (x, old) in before.items() if self.moment(x).writer is not old)
                outputs = [*tensors_in(value), *(before[name][0] for name in call.mutates)]
                call.results = frozenset(self.moment(tensor).writer for tensor in outputs)
            self._returned.append(call)

    def _enter(self, frame: FrameType, function: FunctionType) -> None:
        formals = inspect.signature(function).parameters.values()
        values = {p.name: frame.f_locals[p.name] for p in formals}
        if not (tensors := {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}):
            return
        spread = {p.name for p in formals if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        defaults = {p.name for p in formals if values[p.name] is p.default or (p.name in spread and not values[p.name])}
        with unwatched():
            before = {name: (tensor, self.moment(tensor).writer) for name, tensor in tensors.items()}
            seen = {
                name: Undescribed("*args or **kwargs") if name in spread else self._seen(v)
                for name, v in values.items()
            }
        self._stack.append((frame, SeenCall(function, seen, frozenset(defaults)), before))

    def _seen(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value if _is_literal(value) else Undescribed(f"a {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested or value.dtype not in DTYPES or not value.numel():
            return Undescribed("a tensor that is empty, or of a kind that is not modelled")
        if (layout := _layout(value)) is None:
            return Undescribed("a tensor with strides that `args` cannot express")
        seen = SeenTensor(DTYPES[value.dtype].name, tuple(value.shape), layout)
        if not DTYPES[value.dtype].is_integer or value in self._marks.valueless or value in self._marks.blank:
            return seen
        origin = self.moment(value).writer.action
        if isinstance(origin, ValueSource) and origin.is_random and (drawn := origin.contents):
            ends = int(drawn.least.data), int(drawn.greatest.data)
            return seen._replace(ends=ends, theory="distinct" * drawn.distinct)
        numbers = value.detach().numpy().ravel()
        rises = value.dim() == 1 and len(numbers) > 1 and numbers[0] == 0 and (numbers[1:] >= numbers[:-1]).all()
        theory = "distinct" if len({*numbers.tolist()}) == len(numbers) > 1 else ""
        is_offsets = rises and numbers[-1] >= len(numbers)  # Unlike an arange.
        return seen._replace(ends=(int(numbers.min()), int(numbers.max())), theory="offsets" if is_offsets else theory)

    def launch(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[torch.Tensor]) -> None:
        """It belongs to the outermost call of the library's. Failing that, to the innermost of the tests' own."""
        super().launch(kernel, args, kwargs, written)
        calls = [call for _, call, _ in self._stack]
        theirs = [call for call in calls if call.function.__code__.co_filename not in self._test_files]
        if not (owner := next(iter(theirs or calls[::-1]), None)):
            self.left_out["no function at the top of a module takes its tensors"] += 1
            return
        self.launching += [] if owner in self.launching[-len(calls) :] else [owner]
        owner.launches.update(self.moment(tensor).writer for tensor in written)

    def _compare(self, actual: Any, expected: Any, options: Mapping[str, Any]) -> None:
        for pair in (pair for pair in pairs_in(actual, expected) if all(map(torch.is_tensor, pair))):
            with unwatched():
                plain, launched = sorted((self.moment(side).writer for side in pair), key=lambda d: d.has_kernel)
            behind, beside = {*leading_to([launched])}, {*leading_to([plain])}
            owners = [call for call in self._returned if call.launches & behind]
            if len(owners) == 1 and not plain.has_kernel:
                found = (call for call in self._returned[::-1] if call.results & beside - behind)
                reference = next((call.function for call in found if call.fits(owners[0])), None)
                owners[0].reference = reference or owners[0].reference
