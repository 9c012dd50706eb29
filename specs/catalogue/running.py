"""Runs the code of a user's spec file, which may raise anything, print, or never end."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from contextvars import ContextVar

from formalera.domains.core.context import scoped
from formalera.engine.system.encoding import encoding_hint
from formalera.engine.system.processes import forked
from formalera.specs import language
from formalera.specs.notation.errors import SpecError, spelling

_LIMIT: ContextVar[float | None] = ContextVar("limit", default=None)
_LONGEST = 1e8  # Seconds. Timers overflow on a limit such as 1e300.
_ENDED = "ended"


class UnknownSpec(ValueError):
    """An id that names no node, or a file that defines none."""


def is_file(name: str) -> bool:
    return name.endswith(".py")


def _file_of(name: str) -> str | None:
    """`name` is a model's, or a spec's id."""
    model = name if is_file(name) else name.rpartition(":")[0]
    return os.path.realpath(os.path.expanduser(model)) if is_file(model) else None


def _cause(error: BaseException) -> str:
    match error:
        case SpecError():
            return str(error)
        case NameError(name=name) if name in language.__all__:
            return f"NameError: {error}; import it from formalera.specs.language"
        case ImportError(name=language.__name__) if missing := re.match(r"cannot import name '(\w+)'", str(error)):
            return f"formalera.specs.language has no `{missing[1]}`: {spelling(missing[1])}"
    return f"{type(error).__name__}: {error}"


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output belongs to the report, whether the file prints from Python, from C or from a child."""
    with ExitStack() as stack:
        with suppress(OSError, ValueError):  # Either stream may be closed.
            flush = sys.__stdout__.flush if sys.__stdout__ else lambda: None
            flush()
            stack.callback(os.close, kept := os.dup(1))
            stack.callback(os.dup2, kept, 1)
            stack.callback(flush)
            os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


@contextmanager
def blaming(name: str, callers: Sequence[tuple[str, int]] = ()) -> Iterator[None]:
    """Raises UnknownSpec with the file's line: that of the error, or else the first among `callers`."""
    file = _file_of(name)
    try:
        with _printing_to_stderr() if file else nullcontext():
            yield
    except UnknownSpec:
        raise
    except (Exception, SystemExit) as error:
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        line = next((line for place, line in (*reversed(frames), *callers) if place == file), None)
        cause = _cause(error) + (encoding_hint(error, file) if file else "")
        raise UnknownSpec(f"{file}:{line}: {cause}" if line else f"{name}: {cause}") from None


def limited(seconds: float | None) -> AbstractContextManager[None]:
    """Inside, a spec file that takes longer to load raises UnknownSpec."""
    return scoped(_LIMIT, seconds if seconds is not None and 0 < seconds < _LONGEST else None)


def require_an_end(name: str, load: Callable[[], object]) -> None:
    """Tries `load` in a child first, since nothing can stop a loop in this process for certain."""
    file, seconds = _file_of(name), _LIMIT.get()
    if file is None or seconds is None:
        return
    reading, writing = os.pipe()
    pid = forked(lambda: _try(load, seconds, writing))
    try:
        os.close(writing)
        with open(reading, errors="replace") as pipe:
            said = pipe.read()
    finally:
        with suppress(ProcessLookupError, ChildProcessError):  # The host program may ignore SIGCHLD.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if not said:
        raise UnknownSpec(f"{file}: it ends the process that runs it")
    if said != _ENDED:
        line = re.search(re.escape(file.encode("ascii", "backslashreplace").decode()) + r'", line (\d+)', said)
        raise UnknownSpec(
            f"{file}{f':{line[1]}' if line else ''}: timed out after {seconds:g} s; does it loop for ever?"
        )


def _try(load: Callable[[], object], seconds: float, report: int) -> None:
    """Reports that it ended. Otherwise the alarm writes its stack and kills it, even inside C or with no parent."""
    _LIMIT.set(None)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    faulthandler.register(signal.SIGALRM, report, all_threads=False, chain=True)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with open(os.devnull, "r+") as nowhere, suppress(BaseException):  # The real run will say it all.
        for standard in range(3):
            os.dup2(nowhere.fileno(), standard)
        sys.stdin = sys.stdout = sys.stderr = nowhere
        load()
    os.write(report, _ENDED.encode())
