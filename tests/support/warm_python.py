"""`python ...` in a fork of a process that has imported torch, and neither Triton nor Formalera."""

import atexit
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def _server():
    server = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    return server


def python(*words):
    """As `subprocess.run([sys.executable, *words], capture_output=True, text=True)`, for a script or `-m`."""
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/out", f"{folder}/err"]
        print(json.dumps([[*map(str, words)], os.getcwd(), dict(os.environ), files]), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(words, status, *(Path(file).read_text() for file in files))


def _run(words, directory, environment, files):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for number, file in enumerate([os.devnull, *files]):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT), number)
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], directory
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    import gc

    import torch  # noqa: F401

    gc.freeze()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            _run(*json.loads(line))
            break
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
