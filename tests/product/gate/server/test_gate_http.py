"""The routes and their client, over real sockets of loopback. A stand-in takes the place of the workers."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3
import uvicorn
from rollouts import SPEC

import formalera
from formalera import adapters
from formalera.engine.ir.verdict import Verdict
from formalera.gate.client import remote
from formalera.gate.client.cache import ReplyCache
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.client.local import LocalScorer
from formalera.gate.client.outcome import as_json, unjudged
from formalera.gate.client.tokens import read_token
from formalera.gate.messages import (
    LONGEST_ANSWER,
    GateReply,
    GateRequest,
    GateSettings,
    GateUnavailable,
    NoSandbox,
    RolloutTask,
)
from formalera.gate.server import app
from formalera.runtime.pool import Lost, Pool

TOKEN = "a-token-for-these-tests"
PATIENCE = 300  # Seconds. Only a deadlock takes that long.
REAL_CHECK = Dispatcher.check
LINE = {"source": "right", "spec": SPEC}

pytestmark = pytest.mark.filterwarnings("ignore:formalera gate. http.* does not answer")


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    """An answer that starts with `slow` waits for `go`."""
    state = SimpleNamespace(seen=[], go=threading.Event())

    def check(dispatcher, request):
        state.seen.append(request)
        if request.answer.startswith("slow"):
            assert state.go.wait(PATIENCE)
        if request.answer == "no worker":
            raise GateUnavailable("no worker could be started")
        levels = {"right": "PROVED", "bounded": "BOUNDED"}
        level = levels.get(request.answer.removeprefix("slow "))
        return GateReply(Verdict("PASSED", level) if level else Verdict("UNKNOWN", reason=request.answer))

    monkeypatch.setattr(Dispatcher, "check", check)
    monkeypatch.setattr(remote, "_PAUSE", 0.01)
    monkeypatch.delenv("FORMALERA_TOKEN", raising=False)
    return state


@pytest.fixture
def serving(workers):
    with ExitStack() as stack:

        def start(token=None, queue=8, longest=1 << 20, listener=None):
            scorer = stack.enter_context(closing(LocalScorer(1, unconfined=True)))
            config = uvicorn.Config(app.GateApp(scorer, token, queue, longest).asgi, log_config=None, lifespan="off")
            server, listener = uvicorn.Server(config), listener or socket.create_server(("127.0.0.1", 0))
            listener.listen()
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            stack.callback(workers.go.set)
            return url_of(listener)

        yield start


@pytest.fixture
def silent():
    """A port of ours on which nothing listens yet."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def post(url, body=LINE, **headers):
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    headers = {"Content-Type": "application/json", **headers}
    return urllib3.request("POST", url, body=data, headers=headers, retries=False, timeout=PATIENCE)


def until_metric(url, line):
    end = time.monotonic() + PATIENCE
    while not any(text.startswith(line) for text in urllib3.request("GET", f"{url}/metrics").data.decode().split("\n")):
        assert time.monotonic() < end
        time.sleep(0.01)


def connect(url):
    return socket.create_connection(("127.0.0.1", urllib3.util.parse_url(url).port), PATIENCE)


def head(route, length):
    lines = f"POST {route} HTTP/1.1", "Host: localhost", "Content-Type: application/json", f"Content-Length: {length}"
    return "\r\n".join([*lines, "", ""]).encode()


def test_a_check_and_a_batch(serving):
    url = serving()
    answer = post(f"{url}/check", {"id": 7, **LINE}).json()
    assert (answer["id"], answer["passed"], answer["result"]) == (7, True, "PASSED")
    rollouts = ["right", {"id": "b", "source": "other", "spec": None}, {"source": "right", "wher": "T < 9"}, 3]
    outcomes = post(f"{url}/batch", {"rollouts": rollouts, "spec": SPEC}).json()["outcomes"]
    assert [(o["id"], o["result"]) for o in outcomes] == [(None, "PASSED"), ("b", "UNKNOWN"), *[(None, "ERROR")] * 2]
    assert post(f"{url}/batch", {"rollouts": []}).json() == {"outcomes": []}
    for line in 'outcomes_total{result="PASSED"} 2', 'outcomes_total{result="ERROR"} 2', "cache_hits_total 1":
        until_metric(url, f"formalera_{line}")


def test_health_says_whether_there_is_a_worker(serving, monkeypatch):
    url = serving(TOKEN)
    assert urllib3.request("GET", f"{url}/health", retries=False).status == 503
    monkeypatch.setattr(Dispatcher, "ready", 1)
    assert urllib3.request("GET", f"{url}/health").json() == {"status": "ok"}


def test_a_bad_request_is_told_why(serving, workers):
    url = serving(queue=1, longest=1000)
    for route, body, status, words in [
        ("check", b'{"sou', 400, "not JSON"),
        ("check", b"[1]", 400, "not a JSON object"),
        ("check", b"[" * 999, 400, "the body"),
        ("check", json.dumps(LINE).encode("utf-16"), 400, "UTF-16"),
        ("check", b'{"source": "\xed\xa0\xbd\xed\xb8\x80"}', 400, "not UTF-8"),
        ("check", {"spec": SPEC}, 422, "`source` must be a string"),
        ("check", {"source": ""}, 422, "either `spec`"),
        ("check", {"source": "", "spec": "model.py:norm"}, 422, "does not load a spec from a file"),
        ("check", b" " * 5_000_000, 413, "limit of 1,000 bytes"),
        ("check", iter([b" " * 600] * 2), 413, "limit of 1,000 bytes"),
        ("batch", LINE, 422, "needs `rollouts`"),
        ("batch", {"rollouts": [LINE] * 3}, 413, "the server's limit is 2"),
        ("absent", LINE, 404, "Not Found"),
    ]:
        response = post(f"{url}/{route}", body)
        assert response.status == status and words in response.json()["error"]
    assert workers.seen == [] and post(f"{url}/check", b"\xef\xbb\xbf" + json.dumps(LINE).encode()).json()["passed"]


def test_a_client_cannot_change_the_servers_options(serving, workers):
    url, line = serving(), {**LINE, "source": "bounded"}
    for name, value in {"bounded": True, "unconfined": True, "timeout": 1, "device": "a100", "cache": "."}.items():
        assert post(f"{url}/check", {**line, name: value}).status == 422
        assert post(f"{url}/batch", {"rollouts": [line], name: value}).json()["outcomes"][0]["result"] == "ERROR"
        with pytest.raises(formalera.UsageError, match=f"cannot set `{name}`"):
            formalera.Gate(url=url, **{name: value})
    assert workers.seen == [] and post(f"{url}/check", line).json()["result"] == "UNKNOWN"


def test_a_verdict_on_one_task_is_not_served_for_another(serving, workers):
    tasks = [{"reals": True}, {"tolerance": 0.5}, {"allow_torch": "matmul"}, {"time_at": {}}, {"where": "T < 9"}, {}]
    with formalera.Gate(url=serving()) as gate:
        for task in tasks * 2:
            gate.check("right", spec=SPEC, **task)
    assert [request.task for request in workers.seen] == [RolloutTask.of({"spec": SPEC, **task}) for task in tasks]


def test_a_character_and_its_surrogates_are_cached_apart():
    pair = (chr(0xD83D) + chr(0xDE00), chr(0x1F600))
    broken, whole = (GateRequest(text, RolloutTask(SPEC), GateSettings(1, "h100")) for text in pair)
    with closing(ReplyCache(None)) as cache:
        cache.put(broken, GateReply(Verdict("FAILED")))
        assert cache.get(broken) and not cache.get(whole)


def test_no_page_in_a_browser_gets_through(serving, workers):
    url = serving()
    for headers, status in [
        ({"Origin": "https://page.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.invalid:8642"}, 403),
        ({"Host": "127.0.0.1.page.invalid"}, 403),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ]:
        assert post(f"{url}/check", **headers).status == status
    for route in "metrics", "health":
        assert urllib3.request("GET", f"{url}/{route}", headers={"Host": "page.invalid"}).status == 403
    assert "Access-Control-Allow-Origin" not in urllib3.request("OPTIONS", f"{url}/check").headers
    assert workers.seen == []
    assert [post(f"{url}/check", Host=host).status for host in ("LOCALHOST:1", "[::1]:1")] == [200, 200]


def test_a_token_guards_all_but_health(serving, workers, monkeypatch):
    url = serving(TOKEN)
    for sent in "", "Bearer", "Bearer é", f"Basic {TOKEN}", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}":
        for route in "check", "batch":
            response = post(f"{url}/{route}?token={TOKEN}", Authorization=sent)
            assert response.status == 401 and TOKEN[:-1].encode() not in response.data
    assert urllib3.request("GET", f"{url}/metrics").status == 401
    for token, words in (None, "a token is needed"), (TOKEN[::-1], "the token is wrong"):
        with formalera.Gate(url=url, token=token) as gate, pytest.raises(formalera.UsageError, match=words):
            gate.check_many(["right"], spec=SPEC)
    assert workers.seen == []
    assert post(f"{url}/check", Authorization=f"bearer {TOKEN}", Host="gate.invalid").status == 200
    monkeypatch.setenv("FORMALERA_TOKEN", TOKEN)
    with formalera.Gate(url=f"{url}/") as gate:
        assert gate.check("right", spec=SPEC)


def test_a_token_is_read_as_people_save_it_and_never_shown(silent, monkeypatch):
    Path("token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    Path("wide").write_text(TOKEN, "utf-16")
    Path("empty").touch()
    monkeypatch.setenv("FORMALERA_TOKEN", " ")
    assert (read_token(file="token"), read_token()) == (TOKEN, None)
    url = url_of(silent)
    for options in [
        *({"url": url, "token": token} for token in (f"{TOKEN}\n{TOKEN}", f"{TOKEN}é", "short", TOKEN.encode())),
        *({"url": url, "token_file": file} for file in (TOKEN, "wide", "empty")),
        *({"url": text} for text in (url.replace("//", f"//me:{TOKEN}@"), f"{url}?token={TOKEN}", TOKEN, "")),
        {"token": TOKEN},
    ]:
        with pytest.raises(formalera.UsageError) as raised:
            formalera.Gate(**options)
        assert TOKEN not in str(raised.value)


def test_overload_is_a_status_to_retry_and_a_gate_waits_it_out(serving, workers):
    url = serving(queue=1)
    with ThreadPoolExecutor() as threads, formalera.Gate(url=url) as gate:
        first = threads.submit(gate.check, "slow right", spec=SPEC)
        until_metric(url, "formalera_pending 1")
        assert post(f"{url}/batch", {"rollouts": [LINE] * 2}).status == 503
        rest = threads.submit(gate.check_many, [*map(str, range(20))], spec=SPEC)
        until_metric(url, "formalera_pending 2")
        refused = post(f"{url}/check")
        assert (refused.status, refused.headers["Retry-After"], [*refused.json()]) == (503, "1", ["error"])
        with formalera.Gate(url=url, patience=0.3) as hasty, pytest.raises(formalera.GateUnavailable):
            hasty.check_many(["right"], spec=SPEC)
        workers.go.set()
        assert first.result() and [outcome.reason for outcome in rest.result()] == [*map(str, range(20))]


def test_a_server_without_workers_gives_no_outcome(serving):
    url, line = serving(), {**LINE, "source": "no worker"}
    assert post(f"{url}/check", line).status == post(f"{url}/batch", {"rollouts": [LINE, line]}).status == 503
    with formalera.Gate(1, unconfined=True) as own:
        assert own.check(**line).result == "ERROR"


def test_only_a_death_that_the_rollout_may_have_caused_counts_against_it(serving, monkeypatch):
    monkeypatch.setattr(Dispatcher, "check", REAL_CHECK)
    dead, early, passed = Lost(0, "died"), NoSandbox("it did not start"), GateReply(Verdict("PASSED", "PROVED"))
    answers = iter([*[early] * 6, *[dead] * 6, *[dead, early] * 5, passed])
    monkeypatch.setattr(Pool, "run", lambda pool, task: next(answers))
    url = f"{serving()}/check"
    assert post(url).status == 503 and [post(url).json()["result"] for _ in range(2)] == ["ERROR", "PASSED"]


def test_what_waits_for_a_client_that_left_is_dropped(serving, workers):
    url, body = serving(), json.dumps({"rollouts": ["slow", "never", "nor this"], "spec": SPEC}).encode()
    with connect(url) as leaving:
        leaving.sendall(head("/batch", len(body)) + body)
        until_metric(url, "formalera_wait_seconds_count 1")
    until_metric(url, "formalera_pending 0")
    workers.go.set()
    assert post(f"{url}/check").json()["passed"] and [seen.answer for seen in workers.seen] == ["slow", "right"]


def test_a_body_that_never_comes_loses_its_place(serving, monkeypatch):
    monkeypatch.setattr(app, "_UPLOAD", 0.01)
    with connect(url := serving(queue=0)) as stalled:
        stalled.sendall(head("/check", 100))
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
        until_metric(url, "formalera_pending 0")


def test_a_lost_server_raises_and_one_that_comes_back_answers(silent, serving):
    with formalera.Gate(2, url=url_of(silent), patience=0.2) as gate, pytest.warns(RuntimeWarning, match="refused"):  # noqa: SIM117
        with pytest.raises(formalera.GateUnavailable, match="has scored nothing"):
            gate.check_many(["right"] * 50, spec=SPEC)
    with formalera.Gate(url=url_of(silent)) as gate, ThreadPoolExecutor() as threads:
        waiting = threads.submit(gate.check, "right", spec=SPEC)
        serving(listener=silent)
        assert waiting.result()


def test_a_lost_server_gives_a_trainer_no_score(silent):
    options = {"gate": {"url": url_of(silent), "patience": 0.1}, "unknown": 0.5}
    with pytest.raises(formalera.GateUnavailable):
        adapters.verl_reward("triton", "right", SPEC, **options)
    with pytest.raises(formalera.GateUnavailable):
        adapters.trl_reward([""] * 200, ["right"] * 200, spec=SPEC, **options)


def test_a_server_that_hangs_raises(silent):
    silent.listen()
    with formalera.Gate(url=url_of(silent), patience=0.1) as gate, pytest.raises(formalera.GateUnavailable):
        gate.check("right", spec=SPEC)


def test_closing_a_gate_ends_its_wait(serving):
    with ThreadPoolExecutor() as threads:
        with formalera.Gate(url=(url := serving())) as gate:
            waiting = threads.submit(gate.check, "slow", spec=SPEC)
            until_metric(url, "formalera_pending 1")
        assert "closed" in str(waiting.exception(PATIENCE))


def test_no_rollout_makes_a_gate_raise(serving):
    with formalera.Gate(url=serving()) as gate:
        assert gate.check("#" * (LONGEST_ANSWER + 100_000), spec=SPEC).findings[0].code == "gate-rule"
        assert gate.check("\ud800\0é", spec=SPEC).reason == "\ud800\0é"


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (200, "<html>", formalera.UsageError),
        (200, '{"passed": true}', formalera.UsageError),
        (200, json.dumps(as_json(unjudged("")) | {"passed": "false"}), formalera.UsageError),
        (307, "", formalera.UsageError),
        (404, TOKEN, formalera.UsageError),
        (500, TOKEN, formalera.GateUnavailable),
        (502, TOKEN, formalera.GateUnavailable),
    ],
    ids=lambda value: str(value)[:12],
)
def test_another_kind_of_server_gives_no_outcome(status, body, error):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.add(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

    paths = set()
    with HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        patience = 0.5 if status == 502 else PATIENCE
        with formalera.Gate(url=f"{url_of(other.socket)}/gate", token=TOKEN, patience=patience) as gate:  # noqa: SIM117
            with pytest.raises(error) as raised:
                gate.check_many(["right"], spec=SPEC)
        other.shutdown()
    assert paths == {"/gate/check"} and TOKEN not in str(raised.value)
