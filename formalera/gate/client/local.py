"""Scores on workers of this process's own: from the cache if it can, and with a time on the GPU if that is asked."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from formalera.gate.client.cache import ReplyCache
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.client.outcome import Outcome, earns, outcome_of
from formalera.gate.client.tasks import TaskReport, report_of
from formalera.gate.messages import GateReply, GateRequest, GateSettings, GateUnavailable, RolloutTask, too_long
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, WorkerLost
from formalera.timing.timer import Timer

_MOST_WORKERS = 8  # By default.


def worker_count(workers: object, default: int) -> int:
    if workers is None:
        return default
    if not (type(workers) is int and workers > 0):
        raise UsageError(f"the number of workers must be a positive integer, not {workers!r}")
    return workers


class LocalScorer:
    """For any number of threads. The options are those of `Gate`."""

    def __init__(
        self,
        workers: int | None = None,
        *,
        timeout: float = 60.0,
        bounded: bool = False,
        cache: str | os.PathLike[str] | None = None,
        device: str = "h100",
        backend: str = "local",
        unconfined: bool = False,
    ) -> None:
        self.size = worker_count(workers, min(len(os.sched_getaffinity(0)), _MOST_WORKERS))
        if not isinstance(cache, str | os.PathLike | None):
            raise UsageError(f"`cache` must be the path of a folder, not {cache!r}")
        if bounded not in (True, False):  # The text "false" would be true.
            raise UsageError(f"`bounded` must be True or False, not {bounded!r}")
        self.settings, self.bounded = GateSettings(timeout, device, unconfined=unconfined), bool(bounded)
        self.on_cache_hit: Callable[[], None] = lambda: None
        with ExitStack() as resources:
            self._cache = ReplyCache(None if cache is None else Path(cache).expanduser())
            resources.callback(self._cache.close)
            self.dispatcher = Dispatcher(backend, self.size, unconfined)
            resources.callback(self.dispatcher.close)
            self._timer = resources.enter_context(
                Timer("`time_at` needs a CUDA GPU on the machine that opened the gate")
            )
            self.close = resources.pop_all().close

    def outcome(self, source: str, task: RolloutTask) -> Outcome:
        """Raises UsageError for a bad task, and GateUnavailable if there is no worker to be had."""
        reply, gpu_seconds = too_long(source) or self.reply(GateRequest(source, task, self.settings)), None
        if reply.blame == "task":
            raise UsageError(reply.verdict.reason)
        if reply.timed and earns(reply, self.bounded):
            gpu_seconds, reply = self._timed(reply)
        return outcome_of(reply, task, self.bounded, gpu_seconds)

    def examine(self, task: RolloutTask) -> TaskReport:
        report = report_of(self.dispatcher.check(GateRequest(None, task, self.settings)), self.bounded)
        if report.rewardable and task.time_at is not None:
            self._timer.start()
        return report

    def reply(self, request: GateRequest) -> GateReply:
        if reply := self._cache.get(request):
            self.on_cache_hit()
        else:
            self._cache.put(request, reply := self.dispatcher.check(request))
        return reply

    def _timed(self, reply: GateReply) -> tuple[float | None, GateReply]:
        """A Plan that does not run on the real device loses its pass."""
        try:
            found = self._timer.measure(reply.timed or "", self.settings.timeout)
        except WorkerLost:
            found = None
        if isinstance(found, float):
            return found, reply
        if self._timer.closed:
            raise GateUnavailable("the gate was closed")
        if isinstance(found, Lost):
            found = "the process that ran it died" if found.death else f"it took more than {self.settings.timeout:g} s"
        reason = f"proved, but it could not be run on the GPU: {found}"
        return None, replace(reply, verdict=replace(reply.verdict, result="UNKNOWN", level=None, reason=reason))
