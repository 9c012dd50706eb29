"""What host code reads from outside its arguments and its Python state: the clock, the environment and files."""

from __future__ import annotations

import builtins
import datetime
import io
import os
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from formalera.frontends.standins.base.patching import Patch
from formalera.frontends.standins.base.questions import Question, ask, intercepted
from formalera.frontends.standins.base.recording import ACTIVE, is_installed, refuse, users_frames
from formalera.frontends.standins.base.shown import result_is_only_shown, tested_against

UNSET = "unset"
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_READ_BY_LIBRARIES = ("TRITON_", "TORCH", "PYTORCH_", "CUDA_")  # Another value would have to reach those too.


def _changing(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if ACTIVE.get() and not result_is_only_shown():
        refuse(f"depends on `{real.__name__}()`, which is not the same in every call")
    return real(*args, **kwargs)


def _dated(real: type) -> type:
    class Substitute(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    clocks = [name for name in ("now", "utcnow", "today") if hasattr(real, name)]
    return Substitute(
        real.__name__, (real,), {name: staticmethod(partial(_changing, getattr(real, name))) for name in clocks}
    )


def _variable(real: Callable[..., str], environment: Any, name: str) -> str:
    """A setting is the user's to choose, so its value is assumed. A switch is also tried in its other positions."""
    if environment is not os.environ or not isinstance(name, str):
        return real(environment, name)
    try:
        value = real(environment, name)
    except KeyError:
        value = UNSET
    text, frame, recording = f"os.environ[{name!r}]", next(users_frames()), ACTIVE.get()
    if recording:
        state = "is not set" if value is UNSET else "has its present value"
        recording.assumptions.add(f"the environment variable {name} {state}")
    tested = [] if is_installed(frame.f_globals) or name.startswith(_READ_BY_LIBRARIES) else tested_against()
    # The present value is no answer by name, since a finding must not show it.
    answers = (None, *(other for other in dict.fromkeys((*tested, UNSET)) if tested and other != value))
    answer = ask(Question(text, answers, may_fall_back=True, may_raise=True, may_stop=True))
    if (value if answer is None else answer) is UNSET:
        raise KeyError(name)
    return value if answer is None else str(answer)


def _file(is_written: Callable[..., bool], real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    recording, path = ACTIVE.get(), args[0] if args else None
    if recording and isinstance(path, str | bytes | os.PathLike):
        name, writes = os.path.abspath(os.fsdecode(path)), is_written(*args[1:], **kwargs)
        if recording.files.setdefault(name, writes) != writes or "+" in str(kwargs.get("mode", args[1:2])):
            refuse(f"both reads and writes the file {name}, so a later call may do something else")
        recording.assumptions.update([] if writes else [f"the file {name} stays as it is"])
    return real(*args, **kwargs)


def _opens_to_write(mode: str = "r", *args: Any, **kwargs: Any) -> bool:
    return "r" not in mode


def _has_write_flag(flags: int, *args: Any, **kwargs: Any) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_RDWR))


_FILES: tuple[tuple[ModuleType, str, Callable[..., bool]], ...] = (
    *((owner, "open", _opens_to_write) for owner in (builtins, io)),
    (os, "open", _has_write_flag),
    *((os, name, lambda *args, **kwargs: False) for name in ("stat", "listdir", "access")),
)
_directly = partial(intercepted, is_on=ACTIVE.get, relayed=False)
CALL_PATCHES: list[Patch] = [
    *(_directly(time, name + unit, _changing) for name in _CLOCKS for unit in ("", "_ns")),
    *(_directly(time, name, _changing) for name in ("localtime", "gmtime", "strftime", "ctime", "clock_gettime")),
    *(_directly(os, name, _changing) for name in ("getpid", "urandom", "times")),
    *(_directly(owner, name, partial(_file, is_written)) for owner, name, is_written in _FILES),
]
ENVIRONMENT_PATCH = intercepted(type(os.environ), "__getitem__", _variable, relayed=False)

_DATES = {name: _dated(getattr(datetime, name)) for name in ("datetime", "date")}
_DATETIME = ModuleType("datetime")
vars(_DATETIME).update(vars(datetime), **_DATES)
# Its classes cannot be patched.
SUBSTITUTES = {id(datetime): _DATETIME, **{id(getattr(datetime, name)): kind for name, kind in _DATES.items()}}
