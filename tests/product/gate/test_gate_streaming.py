"""A caller may wait for each answer before it writes the next line."""

import json
import os
import select
import signal
import subprocess
import sys
import threading

import pytest
from rollouts import HONEST, SPEC, UNCONFINED

import formalera
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.client.gate import stream
from formalera.gate.messages import undecided

PATIENCE = 300  # Seconds. Only a deadlock takes that long.


def started(file):
    command = [sys.executable, "-m", "formalera", "gate", file, "--jobs", "1", *["--unconfined"] * UNCONFINED]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell starts a job in the background with interrupts ignored, and its children inherit that.
    return subprocess.Popen(
        command, bufsize=0, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    )


def answer_to(line, pipe, gate):
    pipe.write(json.dumps(line).encode() + b"\n")
    if not select.select([gate.stdout], [], [], PATIENCE)[0]:
        gate.kill()
        pytest.fail("no answer came")
    return json.loads(gate.stdout.readline())


@pytest.mark.parametrize("file", ["-", "fifo"])
def test_each_answer_comes_before_the_next_line(file):
    os.mkfifo("fifo")
    with started(file) as gate:
        with gate.stdin if file == "-" else open(file, "wb", buffering=0) as pipe:
            if file == "-":
                assert answer_to({"source": HONEST, "spec": SPEC}, pipe, gate)["passed"]
            assert [answer_to({"id": number}, pipe, gate)["id"] for number in range(3)] == [0, 1, 2]
        assert gate.wait(PATIENCE) == 2


def test_an_interrupt_ends_a_gate_that_waits_for_a_line():
    with started("-") as gate:
        answer_to({}, gate.stdin, gate)
        gate.send_signal(signal.SIGINT)
        assert gate.wait(PATIENCE) == 130 and b"Traceback" not in gate.stderr.read()


def test_lines_are_scored_side_by_side_and_answered_in_order(monkeypatch):
    last_is_done = threading.Event()

    def check(dispatcher, request):
        if request.answer == "0":
            assert last_is_done.wait(PATIENCE)
        if request.answer == "19":
            last_is_done.set()
        return undecided(request.answer)

    monkeypatch.setattr(Dispatcher, "check", check)
    texts = [*map(str, range(500))]
    with formalera.Gate(2, unconfined=True) as gate:
        assert [outcome.reason for outcome in stream(gate, ({"source": t, "spec": SPEC} for t in texts))] == texts
        last_is_done.clear()
        assert [outcome.reason for outcome in gate.check_many(texts, spec=SPEC)] == texts
