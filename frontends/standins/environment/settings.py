"""The table of what host code can ask about torch's modes, its build and the device's memory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.torch_version import TorchVersion

from formalera.frontends.standins.base import questions
from formalera.frontends.standins.base.patching import ABSENT, Patch
from formalera.frontends.standins.base.profiles import STANDING_IN, current_gpu
from formalera.frontends.standins.base.questions import ProcessSetting, Question, ask, current_answers, intercepted
from formalera.frontends.standins.base.recording import ACTIVE, refuse
from formalera.frontends.standins.base.shown import result_is_only_shown
from formalera.frontends.standins.environment.amounts import Amount, AmountAnswer

_C, _CUDNN, _BUILT_FOR, _VERSION = torch._C, torch.backends.cudnn, torch.version.cuda, torch.__version__
_CUDA_RELEASES = ("12.8", "12.6", "12.9", "13.0")  # That the supported releases of torch are built for.
_USED = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
RECORDED: ContextVar[bool] = ContextVar("recorded", default=False)  # Code that is run once gets the usual answers.
_LAZY = vars(torch)["__getattr__"]
_SCARCE = 1 << 30  # Free bytes.
_BLOCK, _CONTEXT = 512, 256 << 20  # The allocator's least block, and the least that CUDA keeps for itself.


@contextmanager
def _in_mode(mode: str) -> Iterator[None]:
    with torch.inference_mode(mode == "inference_mode"), torch.set_grad_enabled(mode == "enable_grad"):
        yield


def _mode() -> str:
    return "inference_mode" if _C.is_inference_mode_enabled() else "enable_grad" if _C.is_grad_enabled() else "no_grad"


def _setting(get: Callable[[], Any], put: Callable[[Any], Any]) -> ProcessSetting:
    @contextmanager
    def holding(answer: Any) -> Iterator[None]:
        before = get()
        put(answer)
        try:
            yield
        finally:
            put(before)

    return ProcessSetting(get, holding)


def _flag(text: str, stem: str, usual: bool = False, **excuses: Any) -> Question:
    setting = _setting(getattr(_C, f"_get_{stem}"), getattr(_C, f"_set_{stem}"))
    return Question(text, (usual, not usual), setting=setting, **excuses)


MODE = Question(
    "grad mode",
    ("enable_grad", "no_grad", "inference_mode"),
    is_arbitrary=True,
    setting=ProcessSetting(_mode, _in_mode),
)
AUTOCAST = Question(
    "torch.is_autocast_enabled()",
    (False, True),
    may_fall_back=True,
    may_narrow=True,
    setting=_setting(partial(_C.is_autocast_enabled, "cuda"), partial(_C.set_autocast_enabled, "cuda")),
)
_AUTOCAST_DTYPE = Question(
    "torch.get_autocast_dtype('cuda')",
    ("float16", "bfloat16"),
    setting=_setting(
        lambda: str(_C.get_autocast_dtype("cuda")).removeprefix("torch."),
        lambda name: _C.set_autocast_dtype("cuda", getattr(torch, name)),
    ),
)
_PRECISION = Question(
    "torch.get_float32_matmul_precision()",
    ("highest", "high", "medium"),
    setting=_setting(_C._get_float32_matmul_precision, _C._set_float32_matmul_precision),
)
_DETERMINISM = _flag("torch.are_deterministic_algorithms_enabled()", "deterministic_algorithms", may_fall_back=True)
_COMPILING = Question("torch.compiler.is_compiling()", (False, True), may_fall_back=True)
# Code may be written for the first GPU alone. On another it must only give no wrong answer.
GPU_INDEX = Question("the GPU's index", (0, 1), may_fall_back=True, may_stop=True)
STREAM = Question("torch.cuda.current_stream().cuda_stream", (0, 1 << 46), may_fall_back=True, may_raise=True)


def gpu_index() -> int:
    """Of the GPU that has the inputs."""
    return int(current_answers().to(GPU_INDEX.text, 0) or 0)


def is_callers_autocast() -> bool:
    return bool(current_answers().to(AUTOCAST.text, False))


def _either(text: str) -> Question:
    return Question(text, (False, True), may_fall_back=True, may_raise=True)


def _always(answer: Any) -> Question:
    """No user of a GPU gets another."""
    return Question("", (answer,))


# Each question, the owner of the functions that ask it, and their names.
_TABLE: tuple[tuple[Question, Any, str], ...] = (
    *((MODE, owner, "is_grad_enabled is_inference_mode_enabled") for owner in (torch, _C)),
    (AUTOCAST, torch, "is_autocast_enabled"),
    (_AUTOCAST_DTYPE, torch, "get_autocast_dtype get_autocast_gpu_dtype"),
    (_PRECISION, torch, "get_float32_matmul_precision"),
    (_PRECISION, _C, "_get_cublas_allow_tf32 _get_fp32_precision_getter"),
    (_DETERMINISM, torch, "are_deterministic_algorithms_enabled get_deterministic_debug_mode"),
    *(
        (_flag(f"torch.backends.cudnn.{name}", f"cudnn_{name}", usual), vars(type(_CUDNN))[name], "getter")
        for name, usual in (("enabled", True), ("benchmark", False), ("deterministic", False), ("allow_tf32", True))
    ),
    (_COMPILING, torch.compiler, "is_compiling is_dynamo_compiling"),
    (_either("torch.compiler.is_exporting()"), torch.compiler, "is_exporting"),
    (_either("torch.jit.is_tracing()"), torch.jit, "is_tracing"),
    (_either("torch.cuda.is_current_stream_capturing()"), torch.cuda, "is_current_stream_capturing"),
    (Question("torch.cuda.device_count()", (*range(1, 9), 16), is_arbitrary=True), torch.cuda, "device_count"),
    (Question("torch.backends.cudnn.version()", (91002, 90100, 91900), is_arbitrary=True), _CUDNN, "version"),
    (GPU_INDEX, torch.cuda, "current_device"),
    (_always(True), torch.backends.cuda, "is_built"),
    (_always(True), _CUDNN, "is_available"),
    (_always(True), torch.cuda, "is_initialized is_tf32_supported _is_compiled"),
)


def _answer(question: Question, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    recording = ACTIVE.get()
    if question is MODE and recording and recording.differentiates:
        return real(*args, **kwargs)
    if question.setting and not recording:  # The mode in which code is loaded need not be that of its calls.
        now = question.setting.get()
        at_import = replace(question, text=f"{question.text} at import", may_fall_back=False, may_narrow=False)
        question = replace(at_import, setting=replace(question.setting, get=lambda: now))
    answer = ask(question)
    return real(*args, **kwargs) if question.setting else answer


def _amount(text: str, span: range, usual: int, **excuses: Any) -> Any:
    question = Question(text, (usual,), is_arbitrary=True, **excuses)
    if result_is_only_shown() or RECORDED.get():
        return usual
    return Amount(AmountAnswer(question, span))


def _used(name: str, real: Any, *args: Any, **kwargs: Any) -> Any:
    return _amount(f"torch.cuda.{name}()", range(_BLOCK, current_gpu().memory - _CONTEXT), 2 << 20)


def _free(real: Any, *args: Any, **kwargs: Any) -> Any:
    """Running out of memory is no fault, and nor is sparing it."""
    total, excuses = current_gpu().memory, {"may_fall_back": True, "may_raise": True, "scarce": _SCARCE}
    return _amount("torch.cuda.mem_get_info()[0]", range(total - _CONTEXT), total - 4 * _CONTEXT, **excuses), total


def _unmodelled(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if ACTIVE.get() and not result_is_only_shown():
        refuse(f"`{real.__name__}` differs from one use to the next, which is not modelled")
    return real(*args, **kwargs)


def _cuda_release(asker: FrameType, name: str) -> str | None:
    if (gpu := STANDING_IN.get()) is None:
        return _BUILT_FOR
    releases = [release for release in _CUDA_RELEASES if gpu.capability < (10, 0) or release != "12.6"]
    answers = tuple(dict.fromkeys(filter(None, (_BUILT_FOR, *releases))))
    if questions.is_users_question(asker, name):
        return str(ask(Question("torch.version.cuda", answers, is_arbitrary=True)))
    return answers[0] if ACTIVE.get() else _BUILT_FOR


def _of_version(name: str) -> str | None:
    if name != "cuda":
        raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
    return _cuda_release(sys._getframe(1), name)


def _of_torch(name: str) -> Any:
    if name != "__version__":
        return _LAZY(name)
    release = _cuda_release(sys._getframe(1), name)
    tag = (release or "").replace(".", "")
    return _VERSION if release == _BUILT_FOR else TorchVersion(f"{_VERSION.partition('+')[0]}+cu{tag}")


def patches() -> Iterator[Patch]:
    """To go over those of the stand-in device."""
    for question, owner, names in _TABLE:
        present = (name for name in names.split() if hasattr(owner, name))
        yield from (intercepted(owner, name, partial(_answer, question)) for name in present)
    for owner in torch.cuda, torch.cuda.memory, torch.accelerator:
        answers: dict[str, Callable[..., Any]] = {
            **{name: partial(_used, name) for name in _USED},
            **dict.fromkeys(("mem_get_info", "get_memory_info"), _free),
            **dict.fromkeys(("memory_stats", "memory_snapshot", "get_arch_list", "initial_seed"), _unmodelled),
            **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), lambda *args, **kwargs: None),
        }
        yield from (intercepted(owner, name, answer) for name, answer in answers.items() if hasattr(owner, name))


VERSION_PATCHES: list[Patch] = [
    (vars(torch.version), "cuda", ABSENT),
    (vars(torch.version), "__getattr__", _of_version),
    (vars(torch), "__version__", ABSENT),
    (vars(torch), "__getattr__", _of_torch),
]
