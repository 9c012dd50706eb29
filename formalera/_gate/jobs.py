"""What a sandbox can be asked to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from formalera._gate import references, rollout

_JOBS: dict[type, Callable[[Any], str]] = {references.Request: references.run, rollout.Request: rollout.run}


def run(request: object) -> str:
    return _JOBS[type(request)](request)
