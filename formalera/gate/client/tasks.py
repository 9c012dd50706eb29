"""Whether any rollout could earn a task's reward."""

from __future__ import annotations

from dataclasses import dataclass

from formalera.gate.messages import GateReply


@dataclass(frozen=True, slots=True)
class TaskReport:
    rewardable: bool | None  # True if nothing is known to be in the way. None if a second try may tell.
    reason: str | None = None
    warnings: tuple[str, ...] = ()


def report_of(reply: GateReply, bounded: bool) -> TaskReport:
    """Of the reply to a request with no answer."""
    verdict = reply.verdict
    if verdict.reason:
        place = f"{verdict.location}: " if verdict.location else ""
        if reply.cacheable:
            return TaskReport(False, f"{place}{verdict.reason}")
        return TaskReport(False if reply.blame == "task" else None, verdict.reason)
    if verdict.gap and not bounded:
        return TaskReport(False, f"{verdict.gap[0]}; narrow the sizes with `where`, or accept those with --bounded")
    return TaskReport(True, None, verdict.assumptions)
