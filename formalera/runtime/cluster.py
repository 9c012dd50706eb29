"""A way to start a worker as a Ray actor. It only relays to a worker on its node, so the results are the same."""

from __future__ import annotations

import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from formalera.runtime import wire
from formalera.runtime.cache import verifier_digest
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Last, Pool, Task, Worker, WorkerLost
from formalera.runtime.workers import STARTING, WarmParent

try:
    import ray
except ImportError:
    raise UsageError('the backend "ray" needs Ray: install Formalera with its `ray` extra') from None

_SLACK = 60.0  # Seconds, past the actor's own limit, before its node is taken for lost.


class _Actor:
    def __init__(self, new_parent: Callable[[], WarmParent]) -> None:
        self._parent = new_parent()
        self._pool = Pool(self._parent, 1)

    def start(self) -> str:
        self._pool.start()
        return verifier_digest()

    def run(self, task: Task[Any, object]) -> object:
        try:
            return self._pool.run(task)
        except WorkerLost as error:  # Ray would wrap it, and it would read as a lost actor.
            return error


def _relay(channel: socket.socket, actor: Any) -> None:
    """On a thread of the driver, it makes an actor look like any other worker. A loss is answered with WorkerLost."""
    with channel, suppress(EOFError, OSError):
        while True:
            task = wire.load(channel)
            try:
                answer = ray.get(
                    actor.run.remote(task), timeout=None if math.isinf(task.limit) else task.limit + _SLACK
                )
            except ray.exceptions.RayError as error:
                answer = Last(WorkerLost(f"a Ray actor was lost ({type(error).__name__})"))
            wire.dump(channel, answer)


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


class RayCluster:
    def __init__(self, new_parent: Callable[[], WarmParent]) -> None:
        """`new_parent` is called on each actor's node."""
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect()
        self._kind, self._new_parent = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Actor), new_parent
        self._started: dict[Any, bool] = {}  # For each actor.
        self._lock, self._closed = threading.Lock(), False

    def __call__(self) -> Worker:
        """Waits for a free CPU for as long as some other actor is at work."""
        with self._lock:
            if self._closed:
                raise WorkerLost("the cluster was closed")
            actor = self._kind.remote(self._new_parent)
            self._started[actor], starting = False, actor.start.remote()
        try:
            while not ray.wait([starting], timeout=STARTING)[0]:
                if not any([*self._started.values()]):
                    raise WorkerLost("the Ray cluster has no free CPU")
            if ray.get(starting) != verifier_digest():
                raise WorkerLost(
                    "a Ray node has other releases of Formalera, torch, Triton or the solvers than the driver"
                )
        except BaseException:
            self._kill(actor)
            raise
        self._started[actor], (ours, theirs) = True, wire.pair()
        threading.Thread(target=_relay, args=(theirs, actor), daemon=True).start()
        return Worker(ours, lambda busy: self._kill(actor), slack=2 * _SLACK)

    def _kill(self, actor: Any) -> None:
        self._started.pop(actor, None)
        if ray.is_initialized():
            ray.kill(actor)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for actor in [*self._started]:
            self._kill(actor)
        if self._owns_connection:
            ray.shutdown()
