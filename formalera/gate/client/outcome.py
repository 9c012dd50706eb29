"""What the gate returns, and the few lines of it that a policy reads."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from formalera.domains.core.primitives import Location
from formalera.engine.ir.operators import plain_name
from formalera.engine.ir.verdict import Code, Fault
from formalera.gate.messages import FILE, SOLUTIONS, GateReply, RolloutStage, RolloutTask, undecided
from formalera.reports import bounds
from formalera.reports.bounds import Bound, BoundStep, ClaimName
from formalera.reports.results import Configs, Finding, Result, plain, result_of, sizes_text
from formalera.reports.terminal import printable
from formalera.targets.policy import unless_bounded

T = TypeVar("T")

_ADVICE = "launch alike for whole ranges of sizes, with no host loop or table over a size"
_SHARED = (
    *("kernel", "spec", "level", "reason", "domain", "configs", "assumptions", "seconds", "findings"),
    *("claim", "envelope", "rounding", "bounds"),
)
_WIDEST = 300  # Characters of a line. Some of the text is the rollout's own.


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """The gate's answer on one rollout. It is true only if the rollout earns the reward."""

    passed: bool
    result: Literal["PASSED", "FAILED", "UNKNOWN", "ERROR"]  # ERROR is a fault of the task or the gate.
    feedback: str
    stage: RolloutStage | None = None  # If the task is `graded`: how far it got.
    kernel: str  # The function that was checked.
    spec: str | None
    level: Literal["PROVED", "BOUNDED"] | None
    reason: str | None
    domain: str
    configs: Configs
    assumptions: tuple[str, ...]
    seconds: float
    findings: tuple[Finding, ...]
    gpu_seconds: float | None  # Of one call, for a pass whose task has `time_at`.
    kernel_share: float | None = None  # Of the reference's arithmetic, what a right rollout does not leave to torch.
    code: str | None  # Of a pass: the part of the answer that was proved.
    claim: ClaimName | None
    envelope: str | None
    rounding: str | None
    bounds: tuple[Bound, ...]

    def __bool__(self) -> bool:
        return self.passed


def as_json(outcome: Outcome) -> dict[str, Any]:
    return {field.name: plain(getattr(outcome, field.name)) for field in fields(outcome)}


def from_json(data: Mapping[str, Any]) -> Outcome:
    """Undoes `as_json`. Keys that a later release adds are left out."""
    outcome = _record(Outcome, data)
    if outcome.passed is not (outcome.result == "PASSED"):
        raise ValueError("it is not an outcome")
    return outcome


def _record(kind: type[T], data: Any, **private: Any) -> T:
    names = (field.name for field in fields(kind) if field.name in data)  # type: ignore[arg-type]
    return kind(**{name: _PARTS.get(name, _frozen)(data[name]) for name in names}, **private)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _finding(data: Any) -> Finding:
    return _record(Finding, data, _fault=Fault(data["kind"], data["message"], None, ()))


_PARTS: dict[str, Callable[[Any], Any]] = {
    "configs": lambda data: Configs(data["passed"], data["total"]),
    "findings": lambda items: tuple(map(_finding, items)),
    "bounds": lambda items: tuple(_record(Bound, item) for item in items),
    "steps": lambda items: tuple(_record(BoundStep, item) for item in items),
}


def unjudged(reason: str) -> Outcome:
    """An ERROR."""
    return outcome_of(undecided(reason, blame="task"), RolloutTask(), False)


def outcome_of(reply: GateReply, task: RolloutTask, bounded: bool, gpu_seconds: float | None = None) -> Outcome:
    verdict = reply.verdict if bounded else unless_bounded(reply.verdict, _ADVICE)
    result = result_of(FILE, reply.entry, task.spec, verdict, reply.seconds, task.claim)
    passed = earns(reply, bounded)
    stage: RolloutStage = reply.stage if not passed else "equal" if task.reals else "stable"
    lines = [f"ERROR, which is not the rollout's: {verdict.reason}"] if reply.blame else _feedback(result)
    return Outcome(
        passed=passed,
        result="ERROR" if reply.blame else verdict.result,
        feedback="\n".join(printable(_in_plain_words(line.replace("\n", " "))[:_WIDEST]) for line in lines),
        stage=stage if task.graded and not reply.blame else None,
        gpu_seconds=gpu_seconds,
        kernel_share=reply.kernel_share,
        code=reply.code if passed else None,
        **{name: getattr(result, name) for name in _SHARED},
    )


def _in_plain_words(text: str) -> str:
    """A policy wrote `nn.BatchNorm2d`, and has never seen the ATen operator that it becomes."""
    return re.sub(
        r"(?<![\w.])aten(?:\.|::)(\w+)(\.(default|Tensor|Scalar)\b)?", lambda found: plain_name(found[1]), text
    )


def earns(reply: GateReply, bounded: bool) -> bool:
    return not reply.blame and reply.verdict.result == "PASSED" and (bounded or reply.verdict.level == "PROVED")


def _pass(result: Result) -> str:
    sizes = f" for {result._verdict.domain}" if result._verdict.domain else ""
    extent = "for every input" if result.level == "PROVED" else "at some sizes only,"
    gap = f" {bounds.within(result.bounds[0].tolerance or 0)}" if result.claim == "tolerance" else ""
    return f"PASSED: proved{gap} {extent}{sizes}" + (f", {bounds.REALS_ONLY}" if result.claim == "reals" else "")


def _feedback(result: Result) -> Iterator[str]:
    verdict = result._verdict
    if verdict.result == "PASSED":
        yield _pass(result)
    elif verdict.result == "UNKNOWN":
        yield f"UNKNOWN, neither proved nor refuted: {verdict.reason}"
        yield from _place(verdict.location)
        yield from (f"  {line}" for line in verdict.formulas)
    for fault in verdict.faults[:1] + tuple(other for other in verdict.faults[1:] if other.code is Code.GATE_RULE):
        yield from _fault(fault, verdict.configs_total)


def _place(location: Location | None) -> Iterator[str]:
    if location and location.file == FILE:
        yield f"  line {location.line}: {location.text}"
    elif location and location.file.startswith(SOLUTIONS):
        yield f"  {location.file.removeprefix(SOLUTIONS)}, line {location.line}: {location.text}"


def _fault(fault: Fault, configs: int) -> Iterator[str]:
    yield f"FAILED {fault.kind}: {fault.message}"
    yield from _place(fault.location)
    for witness in fault.witnesses[:1]:
        shows = "" if witness.shows == fault.message else witness.shows
        parts = sizes_text(witness), shows, shows and witness.inputs and f"inputs: {witness.inputs}"
        yield from [f"  with {'; '.join(filter(None, parts))}"] if any(parts) else ()
        yield from [f"  {witness.circumstances}"] if str(witness.circumstances) else ()
    if len(fault.configs) < configs and any(fault.configs[:1]):
        yield f"  in the config {fault.configs[0]}"
    yield from (f"  {note}" for note in (*fault.formulas, *fault.notes[:2]))
