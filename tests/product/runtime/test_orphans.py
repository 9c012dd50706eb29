"""No process outlives the command that started it, even one that is stuck in C."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

# It holds the interpreter's lock, so neither a signal handler nor a thread could stop it.
STUCK = """
import itertools, os

def main(*_):
    os.write(2, b"%d\\n" % os.getpid())
    sum(itertools.repeat(0))
"""
COMMANDS = {
    "worker": """
from formalera.runtime.pool import Pool, Task
from formalera.runtime.workers import Fork

Pool(Fork(), 1).run(Task(stuck.main, (), None))
""",
    # As `bench` and the gate start theirs. The thread that did so has ended.
    "helper": """
import os, time
from concurrent.futures import ThreadPoolExecutor
from formalera.runtime.workers import spawn

with ThreadPoolExecutor() as threads:
    helper = threads.submit(spawn, "stuck", os.environ).result()
time.sleep(3600)
""",
}


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_child_dies_with_its_killed_command(kind):
    Path("stuck.py").write_text(STUCK)
    with subprocess.Popen([sys.executable, "-c", f"import stuck\n{COMMANDS[kind]}"], stderr=subprocess.PIPE) as command:
        child = int(command.stderr.readline())
        command.kill()
        ended = select.select([command.stderr], [], [], 60)[0]  # The pipe closes with the last process that has it.
        if not ended:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        assert ended and command.stderr.read() == b""
