"""What a sandbox can be asked to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from formalera._gate import compiling, references, rollout
from formalera.engine import compiler

_JOBS: dict[type, Callable[[Any], str]] = {
    references.Request: references.run,
    rollout.Request: rollout.run,
    compiler.Request: compiling.run,
}


def run(request: object) -> str:
    return _JOBS[type(request)](request)
