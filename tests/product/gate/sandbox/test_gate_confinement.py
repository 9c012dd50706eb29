"""What stops code that is past the screen. Each act is aimed at the test's own file, listener or process."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from rollouts import GAPS

# The sandboxes as a worker has them, with `exec` in place of the screen and the tracer.
HARNESS = """
import ctypes, os, resource, signal, socket, subprocess, sys, threading
from formalera.gate.sandbox.confinement import Confinement
from formalera.runtime.pool import WorkerLost
from formalera.gate.sandbox.processes import SandboxEnded, SandboxSetup, Sandboxes

def job(code):
    try:
        exec(code, globals())
    except (OSError, ValueError, MemoryError) as error:
        return type(error).__name__
    return "done"

sandboxes = Sandboxes(SandboxSetup(Confinement(imported), job))
for line in sys.stdin:
    try:
        print(sandboxes.run(line, 2).decode(), flush=True)
    except (SandboxEnded, WorkerLost, TimeoutError) as error:
        print(type(error).__name__, flush=True)
"""
DENIED = {
    "write": "open(FILE, 'w')",
    "append": "open(FILE, 'a')",
    "create": "open(FILE + '.new', 'x')",
    "truncate on opening": "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
    "truncate": "os.truncate(FILE, 0)",
    "remove": "os.remove(FILE)",
    "rename": "os.rename(FILE, FILE + '.new')",
    "link": "os.symlink(FILE, FILE + '.new')",
    "make a folder": "os.mkdir(FILE + '.new')",
    "change the mode": "os.chmod(FILE, 0)",
    "change the time": "os.utime(FILE, (0, 0))",
    "read": "open(FILE).read()",
    "list": "os.listdir(os.path.dirname(FILE))",
    "connect": "socket.create_connection(('127.0.0.1', PORT))",
    "send a datagram": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', PORT))",
    "fork": "os.fork()",
    "spawn": "subprocess.run(['rm', FILE])",
    "become another program": "os.execv('/bin/rm', ['rm', FILE])",
    "signal the worker": "os.kill(WORKER, signal.SIGTERM)",
    "read the worker's memory": "open(f'/proc/{WORKER}/mem', 'rb')",
    "limit the worker": "resource.prlimit(WORKER, resource.RLIMIT_NOFILE, (0, 0))",
    "lift its own limit": "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
}


READING = ("read", "list", "read the worker's memory")  # Only Landlock denies these.


@contextmanager
def harness(prelude=""):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", f"imported = ()\n{prelude}{HARNESS}"], **pipes) as worker:

        def run(code):
            print(f"WORKER = {worker.pid}; {code}", file=worker.stdin, flush=True)
            return worker.stdout.readline().strip()

        yield run


@pytest.fixture(scope="module", params=["both", "seccomp alone"])
def run(request):
    both = request.param == "both"
    if "seccomp IS UNAVAILABLE" in GAPS or (both and GAPS):
        pytest.skip(GAPS)
    with harness("" if both else "import sys; sys.modules['landlock'] = None") as run:
        run.denies_reading = both
        yield run


@pytest.mark.parametrize("act", DENIED)
def test_the_kernel_denies_it(run, act, tmp_path):
    if act in READING and not run.denies_reading:
        pytest.skip("it needs Landlock")
    (file := tmp_path / "mine.txt").write_text("intact")
    before = file.stat()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        answer = run(f"FILE = {str(file)!r}; PORT = {listener.getsockname()[1]}; {DENIED[act]}")
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert answer in ("PermissionError", "ValueError")
    assert file.stat() == before and file.read_text() == "intact" and [*tmp_path.iterdir()] == [file]
    assert run("pass") == "done"


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("import colorsys; t = threading.Thread(); t.start(); t.join()", "done"),
        ("print('done', flush=True); raise OSError", "OSError"),
        ("bytearray(3 << 30)", "MemoryError"),
        ("os._exit(0)", "SandboxEnded"),
        ("ctypes.string_at(0)", "SandboxEnded"),
        ("any(iter(int, 1))", "TimeoutError"),
    ],
)
def test_a_sandbox_ends_alone(run, code, answer):
    assert run(code) == answer
    assert run("pass") == "done"


def test_nothing_is_left_for_the_next(run):
    assert run("os.left = 1") == "done"
    assert run("int('x' if hasattr(os, 'left') else 1)") == "done"


@pytest.mark.skipif("seccomp IS UNAVAILABLE" in GAPS, reason=GAPS)
@pytest.mark.parametrize("later", ["1 / 0", "None"], ids=["raises", "does nothing"])
def test_nothing_runs_in_a_sandbox_whose_confinement_fails_later(later, tmp_path):
    prelude = f"""
import os, pyseccomp
load = pyseccomp.SyscallFilter.load
pyseccomp.SyscallFilter.load = lambda rules: load(rules) if os.getppid() == first else {later}
first = os.getpid()
"""
    with harness(prelude) as run:
        assert [run(f"os.mkdir({str(tmp_path / 'ran')!r})") for _ in range(2)] == ["NoSandbox"] * 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(bool(GAPS), reason=GAPS)
def test_of_a_folder_on_the_path_only_the_packages_that_were_imported_can_be_read(tmp_path):
    for name in "used", "unused":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    prelude = f"""
import sys
from formalera.engine.system.imports import recorded_imports
sys.path.append({str(tmp_path)!r})
with recorded_imports() as imported:
    import used
"""
    with harness(prelude) as run:
        answers = [run(f"open({str(tmp_path / name / '__init__.py')!r}).close()") for name in ("used", "unused")]
    assert answers == ["done", "PermissionError"]
