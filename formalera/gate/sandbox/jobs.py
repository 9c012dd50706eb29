"""What a sandbox can be asked to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from formalera.engine.ir import compiler
from formalera.gate.sandbox import compiling, references, rollout

_JOBS: dict[type, Callable[[Any], str]] = {
    references.ReferenceJob: references.run,
    rollout.RolloutJob: rollout.run,
    compiler.BuildRequest: compiling.run,
}


def run(request: object) -> str:
    return _JOBS[type(request)](request)
