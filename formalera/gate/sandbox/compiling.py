"""Builds a rollout's kernel for the engine. Triton's stages run in a sandbox of their own, from the validated Plan."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from formalera.engine.ir.compiler import Build, BuildRequest, Instruction
from formalera.frontends.backend.stages import Compiled, compiled
from formalera.gate.screen import allowed


def run(request: BuildRequest) -> str:
    return json.dumps(asdict(compiled(request, allowed.BUILTINS)))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def sandboxed(send: Callable[[object], bytes], request: BuildRequest) -> Compiled:
    """No host code has run where the answer comes from, and the kernel has been screened and lowered."""
    answer = json.loads(send(request))
    build = answer.pop("build")
    code = tuple(Instruction(**{name: _frozen(part) for name, part in each.items()}) for each in build.pop("code"))
    return Compiled(Build(**build, code=code), **answer)
