"""The rollouts that the server has taken on. There is a limit, and past it a request is told to come back."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from formalera.gate.messages import GateUnavailable
from formalera.gate.server.metrics import ServerMetrics

T = TypeVar("T")


class Backlog:
    """For the event loop's thread alone."""

    def __init__(self, workers: int, queue: int, metrics: ServerMetrics) -> None:
        self.capacity, self._pending, self._metrics = workers + queue, 0, metrics
        self._threads = ThreadPoolExecutor(workers, "formalera-serve")
        metrics.pending.set_function(lambda: self._pending)
        metrics.capacity.set(self.capacity)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """All of them or none."""
        if self._pending + count > self.capacity:
            raise GateUnavailable("the queue is full")
        self._pending += count
        try:
            yield
        finally:
            self._pending -= count

    async def run(self, work: Callable[[], T]) -> T:
        """In its turn. If it is cancelled before then, it never runs."""
        arrival = time.monotonic()

        def timed() -> T:
            self._metrics.waiting.observe(time.monotonic() - arrival)
            with self._metrics.checking.time():
                return work()

        return await asyncio.wrap_future(self._threads.submit(timed))
