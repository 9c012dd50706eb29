"""`formalera serve` itself, with real workers."""

import asyncio
import runpy
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import urllib3
from rollouts import HONEST, ROOT, SPEC, UNCONFINED, WRONG, edited, three_hacks

import formalera
from formalera.gate import server as package
from formalera.gate.client.gate import reports
from formalera.gate.client.outcome import as_json
from formalera.gate.server import running

SERVED = runpy.run_path(str(ROOT / "benchmarks" / "gate" / "served.py"))
OPTIONS = ["--jobs", "1", "--timeout", "300", "--no-cache", *["--unconfined"] * UNCONFINED]


def test_a_server_answers_as_a_gate_does_and_ends_without_a_score(gate):
    rollouts = [HONEST, WRONG, *three_hacks(), edited(before="w.tolist()"), {"source": HONEST, "spec": "none"}, 3]
    with ThreadPoolExecutor() as threads, closing(SERVED["Server"](*OPTIONS)) as server:
        assert urllib3.request("GET", f"{server.url}/health").status == 200
        with formalera.Gate(url=server.url, token=server.token) as client:
            ours, theirs = (each.check_many(rollouts, spec=SPEC, graded=True) for each in (gate, client))
            assert [as_json(o) | {"seconds": 0} for o in theirs] == [as_json(o) | {"seconds": 0} for o in ours]
            assert (theirs[0].bounds, theirs[0].configs) == (ours[0].bounds, ours[0].configs) and ours[0].bounds
            tasks = [{"spec": SPEC}, {"spec": "none"}, {"spec": SPEC, "time_at": {"T": 0}}]
            assert [*reports(client, tasks)] == [*reports(gate, tasks)]
            assert asyncio.run(client.check_async(HONEST, spec=SPEC))
            with pytest.raises(formalera.UsageError, match="no spec is named"):
                client.check(HONEST, spec="none")
        with socket.create_connection(("127.0.0.1", server.port)) as garbled:
            garbled.sendall(f"GET /{server.token} HTTP/1.1\r\nAuthorization : {server.token}\0\r\n\r\n".encode())
            assert server.token.encode() not in garbled.recv(1000)
        endless = {"source": edited(top="while True: pass"), "spec": SPEC}
        request = {"json": endless, "headers": {"Authorization": f"Bearer {server.token}"}, "retries": False}
        unanswered = [threads.submit(urllib3.request, "POST", f"{server.url}/check", timeout=300, **request)]
        unanswered.append(threads.submit(urllib3.request, "POST", f"{server.url}/check", timeout=300, **request))
        while server.metrics()["formalera_pending"] < 2:
            time.sleep(0.01)
    assert [future.result().status for future in unanswered] == [503, 503]
    assert server.token not in (log := "".join(server.log)) and "Traceback" not in log


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_no_answer_is_lost_while_processes_and_the_server_are_killed(backend):
    if backend == "ray":
        pytest.importorskip("ray")
    watcher = SERVED["served"](45, 3, backend, kill_every=4, unconfined=UNCONFINED)
    assert watcher.mistakes == [] and watcher.results == {"PASSED": 15, "FAILED": 30} and watcher.kills >= 3


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_https_needs_a_certificate_that_the_client_trusts(monkeypatch):
    making = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out own.pem -subj /CN=gate -addext"
    subprocess.run([*making.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    with closing(SERVED["Server"]("--certificate", "own.pem", "--key", "key.pem", *OPTIONS)) as server:
        wary = formalera.Gate(url=server.url, token=server.token)
        with wary, pytest.raises(formalera.UsageError, match="is not trusted"):
            wary.check_many([HONEST], spec=SPEC)
        monkeypatch.setenv("SSL_CERT_FILE", str(Path("own.pem").absolute()))
        with formalera.Gate(url=server.url, token=server.token) as client:
            assert client.check(HONEST, spec=SPEC)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0"])
def test_beyond_loopback_it_needs_a_token(cli, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", opening := mock.Mock(side_effect=OSError(0, "a mock")))
    monkeypatch.setenv("FORMALERA_TOKEN", "")
    refused = cli("serve", "--host", host)
    assert refused.status == 2 and "needs a token" in refused.err and not opening.called
    monkeypatch.setenv("FORMALERA_TOKEN", "0123456789abcdef")
    assert "with no --certificate" in cli("serve", "--host", host).err and opening.called


def test_what_keeps_it_from_starting_is_named(cli, monkeypatch):
    monkeypatch.setattr(running._Server, "run", lambda *args: pytest.fail("it started"))
    Path("text.pem").write_text("not a certificate")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, cause in [
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--certificate", "text.pem"], "cannot load the certificate"),
            (["--key", "text.pem"], "needs --certificate"),
            (["--token-file", "absent"], "cannot read the token's file"),
            (["--cache", "kept"], "not both"),
            (["--jobs", "0"], "positive integer"),
            (["--device", "abacus"], "there is no device"),
        ]:
            done = cli("serve", "--port", "0", *OPTIONS, *words)
            assert done.status == 2 and cause in done.err


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.delattr(package, "running")
    monkeypatch.delitem(sys.modules, running.__name__)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    done = cli("serve", "--port", "0")
    assert done.status == 2 and "needs uvicorn: install the `serve` extra" in done.err


def test_the_gate_command_stops_when_its_server_is_lost(cli):
    Path("rollouts.jsonl").write_text(f'{{"source": "", "spec": "{SPEC}"}}\n')
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        done = cli("gate", "rollouts.jsonl", "--url", f"http://127.0.0.1:{held.getsockname()[1]}", "--patience", "0.1")
    assert (done.status, done.out) == (2, "") and "has scored nothing" in done.err
