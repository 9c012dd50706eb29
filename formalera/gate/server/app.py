"""The routes. A request brings rollouts and their tasks, and nothing else: the options are the server's."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from formalera.gate.client.lines import object_of
from formalera.gate.client.local import LocalScorer
from formalera.gate.client.outcome import Outcome, as_json, unjudged
from formalera.gate.messages import TASK_KEYS, GateUnavailable, RolloutTask, UnusableGate, answer_of, is_blank
from formalera.gate.server import access
from formalera.gate.server.backlog import Backlog
from formalera.gate.server.metrics import ServerMetrics
from formalera.runtime.errors import UsageError

Body = dict[str, Any]

_UPLOAD = 60.0  # Seconds. A request holds a place in the queue while its body arrives.


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a rollout's text may have no UTF-8 form."""
    return Response(json.dumps(value) + "\n", status, headers, "application/json")


async def _unless_gone(request: Request, answer: Awaitable[Body]) -> Body:
    """What still waits for a client that has left is dropped."""
    answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


class GateApp:
    def __init__(self, scorer: LocalScorer, token: str | None, queue: int, longest: int) -> None:
        self._scorer, self._token, self._longest = scorer, token, longest
        self._metrics = ServerMetrics(scorer)
        self._backlog = Backlog(scorer.size, queue, self._metrics)
        posts = {"/check": self._check, "/batch": self._batch, "/task": self._task}
        routes = [Route(path, partial(self._post, answer), methods=["POST"]) for path, answer in posts.items()]
        routes += [Route("/health", self._health), Route("/metrics", self._scrape)]
        errors = (HTTPException, UsageError, GateUnavailable, ClientDisconnect)
        self.asgi = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, self._refusal))
        self.asgi.router.redirect_slashes = False

    async def _health(self, request: Request) -> Response:
        """It needs no token, so it says little."""
        access.refuse_pages(request.headers, self._token)
        return _json({"status": "ok"}) if self._scorer.dispatcher.ready else _json({"status": "no worker"}, 503)

    async def _scrape(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _admit(self, request: Request) -> None:
        access.refuse_pages(request.headers, self._token)
        access.require_token(request.headers, self._token)

    async def _post(self, answer: Callable[[Body], Awaitable[Body]], request: Request) -> Response:
        self._admit(request)
        access.require_json(request.headers)
        too_large = HTTPException(413, f"the request is larger than the server's limit of {self._longest:,} bytes")
        if int(request.headers.get("content-length", 0)) > self._longest:
            raise too_large
        with self._backlog.places(1):  # Taken before the body is read, so that the queue's limit bounds memory too.
            data = bytearray()
            try:
                async with asyncio.timeout(_UPLOAD):
                    async for chunk in request.stream():
                        data += chunk
                        if len(data) > self._longest:
                            raise too_large
                body = object_of(data.decode("utf-8-sig", "surrogateescape"))
            except TimeoutError:
                raise HTTPException(408, f"the body did not arrive in {_UPLOAD:g} s") from None
            except UsageError as error:
                raise HTTPException(400, f"the body: {error}") from None
            return _json(await _unless_gone(request, answer(body)))

    async def _check(self, line: Body) -> Body:
        return self._answered(line, await self._backlog.run(partial(self._outcome, line)))

    async def _batch(self, body: Body) -> Body:
        """Its other keys are a task for every rollout, as in `check_many`."""
        rollouts = body.pop("rollouts", None)
        if not isinstance(rollouts, list):
            raise UsageError("a batch needs `rollouts`, a list")
        if len(rollouts) > (most := self._backlog.capacity):
            raise HTTPException(413, f"the batch has {len(rollouts):,} rollouts, and the server's limit is {most:,}")

        async def one(rollout: object) -> Body:
            own = rollout if isinstance(rollout, dict) else {"source": rollout}
            line = body | {key: value for key, value in own.items() if not (key in TASK_KEYS and is_blank(value))}
            try:
                return await self._check(line)
            except UnusableGate:
                raise
            except UsageError as error:
                return self._answered(line, unjudged(str(error)))

        with self._backlog.places(len(rollouts[1:])):  # The request has one already.
            checks = [asyncio.ensure_future(one(rollout)) for rollout in rollouts]
            try:
                return {"outcomes": await asyncio.gather(*checks)}
            finally:
                for check in checks:
                    check.cancel()

    def _outcome(self, line: Body) -> Outcome:
        # An unknown key is refused. To ignore it might be to judge by a weaker task than the client meant.
        task = RolloutTask.of({key: value for key, value in line.items() if key not in ("id", "source")})
        return self._scorer.outcome(answer_of(line.get("source")), task)

    async def _task(self, body: Body) -> Body:
        return asdict(await self._backlog.run(lambda: self._scorer.examine(RolloutTask.of(body))))

    def _answered(self, line: Body, outcome: Outcome) -> Body:
        self._metrics.outcomes.labels(outcome.result).inc()
        return {"id": line.get("id"), **as_json(outcome)}

    async def _refusal(self, request: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                status, text, headers = error.status_code, error.detail, error.headers
            case GateUnavailable() | UnusableGate():  # A node that cannot confine is no fault of the task.
                status, text, headers = 503, str(error), {"Retry-After": "1"}
            case ClientDisconnect():
                status, text, headers = 499, "the client left", None
            case _:
                status, text, headers = 422, str(error), None
        self._metrics.refusals.labels(status).inc()
        return _json({"error": text}, status, headers)
