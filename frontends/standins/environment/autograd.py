"""What host code can ask about where an input came from: autograd's flags, its base and its version."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from formalera.frontends.standins.base.questions import Answers, Question, ask
from formalera.frontends.standins.base.recording import Recording
from formalera.frontends.standins.environment.amounts import Amount, AmountAnswer
from formalera.frontends.standins.environment.settings import AUTOCAST, GPU_INDEX, MODE
from formalera.frontends.standins.tensors.memory import key_of

_TRAINED = "parameters require gradients"
_A_TENSOR = "a tensor"
_SEEN_AUTOCAST = replace(AUTOCAST, may_raise=True)
_CASTS = (torch.float32, torch.float16, torch.bfloat16)
_NARROWED_BY_AUTOCAST = frozenset(
    {"mm", "bmm", "mv", "addmm", "addmv", "addr", "addbmm", "baddbmm", "convolution", "_prelu_kernel"}
)
_KEEP_THE_DTYPE = frozenset({"clone", "_unsafe_view", "relu", "new_empty", "new_zeros", "empty_like", "zeros_like"})
_PARAMETERS = Question("the inputs are nn.Parameters", (False, True))


def _is_parameter(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor).get("_is_param"))


def _ask_flags(inputs: Mapping[str, torch.Tensor]) -> None:
    """A kernel with no backward pass may leave the inputs that need one to torch. Parameters nearly always do."""
    for name, tensor in inputs.items():
        if tensor.is_floating_point() and _is_parameter(tensor):
            ask(Question(_TRAINED, (False, True), subjects=(name,)))
        elif tensor.is_floating_point():
            ask(Question(f"{name}.requires_grad", (False, True), may_fall_back=True, subjects=(name,)))


def flagged(answers: Answers, mutable: Iterable[str]) -> dict[str, bool]:
    """The inputs that require a gradient, and whether each is a leaf. One that may be overwritten cannot be."""
    names = (name for question, answer in answers.given.values() if answer for name in question.subjects)
    return {name: name not in mutable and bool(answers.to(f"{name}.is_leaf", True)) for name in names}


def set_types(answers: Answers, inputs: Iterable[torch.Tensor]) -> None:
    for tensor in inputs if answers.to(_PARAMETERS.text, False) else ():
        tensor.__class__ = torch.nn.Parameter


def ask_what_is_named(code: CodeType, recording: Recording) -> None:
    """These attributes hold an answer, and reading them cannot be watched."""
    names = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    if "needs_input_grad" in names and not recording.differentiates:
        with torch._C.DisableTorchFunction():
            _ask_flags(recording.inputs)
    if "prev" in names and not recording.differentiates:  # Of `torch.no_grad()`, `torch.autocast()` and their like.
        ask(MODE)
        ask(AUTOCAST)
    if "Parameter" in names:
        ask(_PARAMETERS)
    if "get_device" in names or {"device", "index"} <= names:
        ask(GPU_INDEX)


def derive(name: str, operands: Sequence[torch.Tensor], result: Any, recording: Recording) -> None:
    """After each torch operation. Notes the results whose dtype would give autocast away."""
    inherits = name in _KEEP_THE_DTYPE and key_of(operands[0]) in recording.narrowed
    if name in _NARROWED_BY_AUTOCAST or (inherits and result.dtype == operands[0].dtype):
        recording.narrowed.add(key_of(result))


def _other_tensor() -> torch.Tensor:
    """It is of no buffer, so its use is refused."""
    with torch._C._DisableTorchDispatch():
        return torch.empty(1, device="meta")


def _tensor_or_none(text: str) -> torch.Tensor | None:
    return _other_tensor() if ask(Question(text, (None, _A_TENSOR))) else None


def _version(name: str) -> Amount:
    return Amount(AmountAnswer(Question(f"{name}._version", (0,)), range(1 << 31)))


def _is_negated(name: str, recording: Recording) -> bool:
    if ask(Question(f"{name}.is_neg()", (False, True), may_fall_back=True, may_raise=True)):
        recording.negated.add(name)
    return name in recording.negated


def _base_of_view(name: str | None, base: torch.Tensor | None, recording: Recording) -> torch.Tensor | None:
    """A view of a view has the first one's base, and a view of an inference tensor has none."""
    if name is None or base is not recording.inputs[name]:
        ask(MODE)
        return base
    if _OF_INPUTS["is_inference"](name):
        return None
    return base if (first := _tensor_or_none(f"{name}._base")) is None else first


# The answer for an input, by its name.
_OF_INPUTS: dict[str, Callable[[str], Any]] = {
    "grad": lambda name: _tensor_or_none(f"{name}.grad"),
    "_base": lambda name: _tensor_or_none(f"{name}._base"),
    "_is_view": lambda name: _tensor_or_none(f"{name}._base") is not None,
    "_version": _version,
    "is_inference": lambda name: ask(Question(f"{name}.is_inference()", (False, True))),
    "output_nr": lambda name: ask(Question(f"{name}.output_nr", (0, 1))),
    "retains_grad": lambda name: ask(Question(f"{name}.retains_grad", (False, True))),
}
_OF_THE_GRAPH = frozenset({"requires_grad", "is_leaf", "grad_fn"})
_OF_THE_DTYPE = frozenset({"dtype", "element_size", "itemsize"})
QUESTIONS = _OF_THE_GRAPH | _OF_INPUTS.keys() | _OF_THE_DTYPE | {"is_neg", "resolve_neg"}


def answer(question: str, tensor: torch.Tensor, real: Callable[[], Any], recording: Recording) -> Any:
    """The inputs' flags are really set, so torch works out those of every other tensor."""
    storage = key_of(tensor)
    if question in _OF_THE_DTYPE:  # Autocast does not act on stand-ins, so only the answer shows it.
        if storage in recording.narrowed and tensor.dtype in _CASTS and ask(_SEEN_AUTOCAST):
            return torch.get_autocast_dtype("cuda") if question == "dtype" else 2
        return real()
    sharing = {name: t for name, t in recording.inputs.items() if key_of(t) == storage}
    name = next((name for name, other in sharing.items() if other is tensor), None)
    if question == "is_neg" and sharing:
        return _is_negated(next(iter(sharing)), recording)
    if question == "resolve_neg" and not recording.negated.isdisjoint(sharing):
        return tensor.clone()
    if recording.differentiates:
        return real()
    if question in ("_base", "_is_view") and name is None:
        base = _base_of_view(next(iter(sharing), None), tensor._base, recording)
        return base if question == "_base" else base is not None
    if question in _OF_INPUTS and sharing and (name or question in ("_version", "is_inference")):
        return _OF_INPUTS[question](next(iter(sharing)))
    if name is None and question in (*_OF_THE_GRAPH, "is_inference"):
        ask(MODE)
    if question in _OF_THE_GRAPH and not (name and _is_parameter(tensor)):
        _ask_flags(sharing if name else recording.inputs)
        if name and question != "requires_grad" and tensor.requires_grad:
            ask(Question(f"{name}.is_leaf", (True, False)))
    return real()
