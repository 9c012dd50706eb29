"""The warm parent: it pays for the imports once, and then forks the workers."""

from __future__ import annotations

import gc
import socket
from functools import partial

from formalera.engine.system.imports import recorded_imports
from formalera.runtime.workers import fork_workers


def main(control: socket.socket) -> None:
    gc.disable()  # Imports make little garbage.
    with recorded_imports() as imported:  # A sandbox may read these packages, wherever they are installed.
        from formalera.gate.service import warm_up, worker

        setup = warm_up.prepared(imported)
    gc.enable()
    fork_workers(control, partial(worker.checker, setup))
