"""From a request to a Build: Triton's stages in one process, then ptxas in another. Each is done once."""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

from formalera.domains.core.budget import OutOfTime, seconds_left
from formalera.domains.core.limits import LIMITS
from formalera.engine.ir.compiler import Build, BuildRequest
from formalera.engine.ir.errors import Unsupported
from formalera.engine.system.processes import die_with, forked
from formalera.frontends.backend.stages import Compiled, compiled, ptx_version
from formalera.frontends.standins.base.recording import one_line

_REGISTERS = 65536  # For one program. A thread gets them eight at a time.
_COMPLAINT = re.compile(r"\b(?:error|fatal)\s*: (.*)")


def ptxas(capability: int) -> Path:
    return Path(get_ptxas(capability).path)


def _complaint(log: str) -> str | None:
    return one_line(found[1]) if (found := _COMPLAINT.search(log)) else None


def _answer(request: BuildRequest, answer: IO[bytes], log: IO[bytes]) -> None:
    for stream in 1, 2:
        os.dup2(log.fileno(), stream)
    pickle.dump(compiled(request), answer)
    answer.flush()


def in_a_child(request: BuildRequest) -> Compiled:
    """For a kernel that is trusted. The compiler can still crash, hang or print."""
    ptx_version(request.target.capability)
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        ours, theirs = os.pipe()  # It closes when the child ends.
        child = forked(lambda: _answer(request, answer, log))
        try:
            os.close(theirs)
            if not select.select([ours], [], [], seconds_left())[0]:
                raise OutOfTime
        finally:
            os.close(ours)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        answer.seek(0)
        log.seek(0)
        data, text = answer.read(), log.read().decode(errors="replace")
    if not data:
        return Compiled(Build(), failure=f"the compiler crashed: {_complaint(text) or one_line(text, 200)}")
    result: Compiled = pickle.loads(data)
    if result.build.problem and not result.build.skipped and (complaint := _complaint(text)):
        return Compiled(Build(f"Triton's back end refuses it: {complaint}"))
    return result


@dataclass(frozen=True, eq=False)
class Builds:
    """A backend for the engine."""

    stages: Callable[[BuildRequest], Compiled] = in_a_child
    confine: Callable[[], None] = lambda: None  # Runs in the process that is about to become ptxas.
    known: dict[bytes, Build] = field(default_factory=dict)

    def __call__(self, request: BuildRequest) -> Build:
        key = hashlib.sha256(repr(request).encode()).digest()
        if key not in self.known:
            result = self.stages(request)
            if result.failure:
                raise Unsupported(f"it could not be compiled, to check that it builds ({result.failure})")
            if len(self.known) >= LIMITS.kept_builds:
                self.known.clear()
            self.known[key] = self._assembled(result, request.target.capability) if result.ptx else result.build
        return self.known[key]

    def _prepare(self, parent: int) -> None:
        die_with(parent)
        self.confine()

    def _assembled(self, result: Compiled, capability: int) -> Build:
        architecture = f"--gpu-name={sm_arch_from_capability(capability)}"
        try:
            done = subprocess.run(
                [ptxas(capability), "-v", architecture, "/dev/stdin", "-o", os.devnull],
                input=result.ptx,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds_left(),
                preexec_fn=partial(self._prepare, os.getpid()),
            )
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
        complaint, used = _complaint(done.stderr), re.search(r"Used (\d+) registers", done.stderr)
        if done.returncode > 0 and complaint and not re.search("(?i)memory|could not be opened", complaint):
            return Build(f"ptxas refuses it: {complaint}", skipped=True)
        if done.returncode or not used:
            raise Unsupported(f"ptxas could not be run on it ({complaint or f'status {done.returncode}'})")
        if (needed := -(-int(used[1]) // 8) * 8 * result.threads) > _REGISTERS:
            return Build(f"its threads need {needed} registers, and a program can have {_REGISTERS}", skipped=True)
        return result.build


BUILDS = Builds()
