"""A task's reference is code too, so it is lowered in a sandbox. Its Goal comes back as untrusted JSON.

A reference may say what it likes of its own task. It must not affect any other.
"""

from __future__ import annotations

import base64
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Sort, Term, TermOp
from formalera.engine.ir import serial
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Halt
from formalera.engine.ir.signature import Scalar
from formalera.engine.ir.vocabulary import Vocabulary, fields_of
from formalera.gate.messages import RolloutTask
from formalera.gate.sandbox.processes import SandboxEnded
from formalera.gate.sandbox.tasks import Goal, goal_of
from formalera.runtime.errors import UsageError, describe

_MOST_KEPT = 64
_TERMS = Vocabulary({op: frozenset(Sort) for op in TermOp if op is not TermOp.UNKNOWN})


@dataclass(frozen=True, slots=True)
class ReferenceJob:
    task: RolloutTask
    device: str


@dataclass(frozen=True, slots=True)
class _Pickled:
    """An input that JSON cannot hold, such as a torch dtype. The worker passes it on, and only a sandbox loads it."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return type(value) in (tuple, list) and all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Term, DType)


def _with_values(goal: Goal, values: dict[str, Any]) -> Goal:
    signature = goal.spec.signature
    parameters = tuple(
        Scalar(p.name, values[p.name]) if isinstance(p, Scalar) and p.name in values else p
        for p in signature.parameters
    )
    return replace(goal, spec=replace(goal.spec, signature=replace(signature, parameters=parameters)))


def run(request: ReferenceJob) -> str:
    """In the sandbox. It sends a Goal's fields with its pickled inputs, or a Halt, or the text of our own error."""
    try:
        goal = goal_of(request.task, request.device)
        values = (p for p in goal.spec.signature.parameters if isinstance(p, Scalar) and not _is_plain(p.value))
        pickles = {p.name: base64.b64encode(pickle.dumps(p.value)).decode() for p in values}
        goal = _with_values(goal, dict.fromkeys(pickles))
        return serial.dumps((tuple(getattr(goal, name) for name in fields_of(Goal)), pickles))
    except UsageError as error:
        return serial.dumps(Halt("contract", str(error), None))
    except Unsupported as error:
        return serial.dumps(Halt("unsupported", error.reason, error.location))
    except Exception as error:
        return serial.dumps(describe(error))


def _validated(message: bytes) -> Goal | Halt:
    whole: Any = tuple.__class_getitem__(tuple(fields_of(Goal).values()))
    try:
        sent = serial.loads_untrusted(message, tuple[whole, Mapping[str, str]] | Halt | str, _TERMS, "a spec")
        if isinstance(sent, tuple):
            parts, pickles = sent
            return _with_values(Goal(*parts), {key: _Pickled(base64.b64decode(text)) for key, text in pickles.items()})
    except ValueError as error:
        return Halt("contract", f"what the reference's process sent is not accepted: {error}", None)
    if isinstance(sent, Halt):
        return sent
    raise MemoryError if sent.startswith("MemoryError") else RuntimeError(f"lowering the reference raised {sent}")


class Goals:
    """A worker's most recent references, so that each is lowered once."""

    def __init__(self) -> None:
        self._kept: dict[ReferenceJob, Goal | Halt] = {}  # The most recently used is last.

    def of(self, task: RolloutTask, device: str, sandboxed: Callable[[ReferenceJob], bytes]) -> Goal:
        """As `goal_of`, but no code of the task's runs in this process. Also raises TimeoutError and WorkerLost."""
        if task.reference is None:
            return goal_of(task, device)
        job = ReferenceJob(task, device)
        try:
            found = self._kept[job] = self._kept.pop(job) if job in self._kept else _validated(sandboxed(job))
        except SandboxEnded as error:
            raise UsageError(f"the reference could not be lowered: {error}") from None
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        if isinstance(found, Goal):
            return found
        raise UsageError(found.message) if found.kind == "contract" else Unsupported(found.message, found.location)
