"""The warm parent: it pays for the imports once, and then forks a worker for each channel that it is offered."""

from __future__ import annotations

import gc
import json
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

from formalera import frontends, specs
from formalera._gate import rollout, wire, worker
from formalera._gate.confinement import Confinement, forked
from formalera._gate.messages import Order, Settings, Task

_SAMPLE = """
import torch
import triton
import triton.language as tl

@triton.jit
def sample(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    row = tl.load(x + at, mask=tl.arange(0, BLOCK) < n, other=0.0).to(tl.float32)
    tl.store(y + tl.program_id(0), tl.rsqrt(tl.sum(row * row, axis=0) / n + 1.0))

def run(x):
    y = torch.empty(x.shape[0], dtype=x.dtype, device=x.device)
    sample[(x.shape[0],)](x.contiguous(), y, x.stride(0), BLOCK=triton.next_power_of_2(x.shape[1]))
    return y
"""
_REFERENCE = "def reference(x): return (x.float().square().mean(1) + 1).rsqrt().to(x.dtype)"


def _warm_up() -> None:
    """Our own sample goes the whole way, so that no fork meets a lazy import or an empty table."""
    frontends.warm_up()
    specs.spec_ids()
    task = Task(reference=_REFERENCE, args=("x=bf16[M,24]",), where=("M <= 64",))
    order = Order(_SAMPLE, task, Settings(600.0, "h100"))
    ruling = worker.rule(order, lambda request, _: rollout.run(pickle.loads(pickle.dumps(request))).encode())
    if ruling.verdict.result != "PASSED":
        raise SystemExit(f"the gate's own sample did not pass: {ruling.verdict}")


def _work(control: socket.socket, channel: socket.socket, confinement: Confinement) -> None:
    control.close()
    worker.serve(channel, confinement)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    _warm_up()
    confinement = Confinement()
    gc.collect()
    gc.freeze()  # The collector would otherwise write to every page that the forks share.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers are reaped as they end.
    with suppress(EOFError, ConnectionError):
        wire.send(control, json.dumps(confinement.gaps).encode())
        while True:
            with wire.accept(control) as channel:
                forked(partial(_work, control, channel, confinement))
    os._exit(0)
