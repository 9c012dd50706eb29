"""What the gate makes of its timer's answers. Stand-ins take the place of the workers and of the GPU."""

from pathlib import Path

from rollouts import SPEC

import formalera
from formalera.engine.ir.verdict import Verdict
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.messages import GateReply
from formalera.timing import timer

STAND_IN = """
import os, time
from formalera.runtime import wire
from formalera.runtime.pool import Last, serve

def main(channel):
    wire.dump(channel, "limits")
    serve(channel, lambda message, compare, safe: eval(message))
"""


def test_a_plan_that_does_not_run_loses_its_pass_and_costs_no_other(monkeypatch):
    Path("stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(timer, "PROCESS", "stand_in")
    proved = Verdict("PASSED", "PROVED")
    monkeypatch.setattr(Dispatcher, "check", lambda self, request: GateReply(proved, timed=request.answer))
    failures = {"Last('no memory')": "no memory", "os._exit(1)": "died", "time.sleep(3600)": "more than 2 s"}
    with formalera.Gate(2, timeout=2, unconfined=True) as gate:
        *failed, timed = gate.check_many([*failures, "0.25"], spec=SPEC)
    assert (timed.passed, timed.gpu_seconds) == (True, 0.25)
    for outcome, cause in zip(failed, failures.values(), strict=True):
        assert outcome.result == "UNKNOWN" and outcome.reason.endswith(cause)
