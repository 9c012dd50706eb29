"""Workers as Ray actors. Each actor only relays to a local worker on its node, so the results are the same."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from formalera.gate.client.cache import version
from formalera.gate.messages import CannotConfine, GateReply, GateRequest, WorkerLost
from formalera.gate.service.local import GRACE, STARTING, Local, LocalWorker
from formalera.runtime.errors import UsageError

try:
    import ray
except ImportError:
    raise UsageError('the backend "ray" needs Ray: install Formalera with its `ray` extra') from None

_SLACK = 60.0  # Seconds, past the actor's own limit, before its node is taken for lost.


class Relay:
    def __init__(self) -> None:
        self._local = Local()
        self._worker: LocalWorker | None = None

    def start(self) -> tuple[str, list[str]]:
        self._worker = self._local.hire()
        return version(), self._worker.gaps

    def ask(self, order: GateRequest) -> GateReply | WorkerLost | CannotConfine:
        try:
            worker = self._worker = self._worker or self._local.hire()
            return worker.ask(order)
        except (WorkerLost, CannotConfine) as error:  # Ray would wrap it, and it would read as a lost actor.
            return error
        finally:
            if self._worker and self._worker.spent:
                self._worker.dismiss()
                self._worker = None


class _Actor:
    def __init__(self, handle: Any) -> None:
        self.handle, self.started, self.spent = handle, False, False
        self.gaps: list[str] = []

    def ask(self, order: GateRequest) -> GateReply:
        try:
            reply: GateReply | Exception = ray.get(
                self.handle.ask.remote(order), timeout=order.settings.timeout + GRACE + _SLACK
            )
        except ray.exceptions.RayError as error:
            self.spent = True
            raise WorkerLost(f"a Ray actor was lost ({type(error).__name__})") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def dismiss(self) -> None:
        if ray.is_initialized():
            ray.kill(self.handle)


@contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster that is started inside stays on loopback, and reports to nobody.

    Even with its dashboard and usage statistics off, Ray starts a server that asks cloud metadata services where it
    is. No option prevents that, so the server is not started.
    """
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda node, **options: setattr(node, "_webui_url", "")),
    ):
        yield


def _connect() -> None:
    # Ray takes an empty address for none, and would join any cluster on this machine or start an open one.
    address = os.environ.get("RAY_ADDRESS", "").strip() or "local"
    if address != "local":
        ray.init(address, log_to_driver=False)
        return
    with private_cluster():
        ray.init("local", include_dashboard=False, log_to_driver=False)


class Cluster:
    def __init__(self) -> None:
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect()
        self._relay = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Relay)
        self._actors: list[_Actor] = []
        self._lock, self._closed = threading.Lock(), False

    def hire(self) -> _Actor:
        """Waits for a free CPU for as long as some other actor is at work."""
        with self._lock:
            if self._closed:
                raise WorkerLost("the gate was closed")
            actor = _Actor(self._relay.remote())
            self._actors = [*(other for other in self._actors if not other.spent), actor]
            starting = actor.handle.start.remote()
        try:
            while not ray.wait([starting], timeout=STARTING)[0]:
                if not any(other.started and not other.spent for other in self._actors):
                    raise WorkerLost("the Ray cluster has no free CPU")
            theirs, actor.gaps = ray.get(starting)
            if theirs != version():
                raise WorkerLost(
                    "a Ray node has other releases of Formalera, torch, Triton or the solvers than the driver"
                )
        except BaseException:
            actor.spent = True
            actor.dismiss()
            raise
        actor.started = True
        return actor

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for actor in self._actors:
            actor.dismiss()
        if self._owns_connection:
            ray.shutdown()
