"""What Prometheus reads. No label takes its value from a request."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

from formalera.gate.client.lines import STATUS
from formalera.gate.client.local import LocalScorer

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class ServerMetrics:
    def __init__(self, scorer: LocalScorer) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "formalera", "registry": self.registry}
        self.outcomes = Counter("outcomes", "Rollouts answered.", ["result"], **ours)
        self.refusals = Counter("refusals", "Requests that got an error, by its HTTP status.", ["status"], **ours)
        self.pending = Gauge("pending", "Rollouts that are being checked, or waiting.", **ours)
        self.capacity = Gauge("capacity", "The most that may be pending.", **ours)
        self.waiting = Histogram("wait_seconds", "From a rollout's arrival to its turn.", buckets=_SECONDS, **ours)
        self.checking = Histogram("check_seconds", "From its turn to its answer.", buckets=_SECONDS, **ours)
        Gauge("workers", "Workers that are up.", **ours).set_function(lambda: scorer.dispatcher.ready)
        scorer.on_cache_hit = Counter("cache_hits", "Rollouts answered from the cache.", **ours).inc
        scorer.dispatcher.on_loss = Counter("retries", "Tries that were lost with a process.", **ours).inc
        settings = {**asdict(scorer.settings), "bounded": scorer.bounded}
        Info("gate", "The server's options.", **ours).info({name: str(value) for name, value in settings.items()})
        for result in STATUS:  # So that a rate is 0, and not absent.
            self.outcomes.labels(result)
