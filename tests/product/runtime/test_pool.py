"""The pool, over each way to start a worker on this machine. The workers import nothing heavy."""

import operator
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from formalera.runtime.pool import Lost, Pool, Task, WorkerLost
from formalera.runtime.workers import Fork, WarmParent, greeting, spawn

ACTS = """
import os, signal, time
from contextlib import nullcontext
from formalera.runtime import wire
from formalera.runtime.pool import Last, serve
from formalera.runtime.workers import fork_workers

def act(code):
    return eval(code)
"""
MAINS = {
    "spawned": "def main(channel): wire.dump(channel, None); serve(channel, act)",
    "warm": "def main(channel): fork_workers(channel, lambda channel: nullcontext(act))",
}


def task(code, seconds=60):
    return Task(operator.call, (code,), seconds, grace=0)


def spawned(module):
    greeting(worker := spawn(module, os.environ), WorkerLost())
    return worker


@pytest.fixture
def starts(monkeypatch):
    for name, main in MAINS.items():
        Path(f"{name}.py").write_text(ACTS + main)
    monkeypatch.syspath_prepend(Path.cwd())
    exec(ACTS, scope := {})
    with closing(WarmParent("warm", os.environ)) as warm:
        yield {"fork": Fork(scope["act"]), "spawn": partial(spawned, "spawned"), "warm parent": warm}


@pytest.fixture(params=["fork", "spawn", "warm parent"])
def start(request, starts):
    return starts[request.param]


def wait_until_dead(pid):
    for _ in range(3000):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return
        except OSError:
            return
        time.sleep(0.01)
    pytest.fail("it is still alive")


def test_a_worker_is_kept_until_it_hangs_dies_or_asks_to_go(start):
    pid = task("os.getpid()")
    ends = task("os.kill(os.getpid(), signal.SIGSTOP)", 0.2), task("os._exit(3)"), task("Last(7)")
    with Pool(start, 1) as pool:
        first, again, hung, second, died, third, last, fourth = pool.map(
            [pid, pid, *(t for e in ends for t in (e, pid))]
        )
        assert first == again and len({first, second, third, fourth}) == 4
        assert isinstance(hung, Lost) and hung.death is None and died.death and last == 7
        wait_until_dead(first)
    wait_until_dead(fourth)


def test_a_worker_that_died_while_idle_costs_nothing(start):
    with Pool(start, 1) as pool:
        os.kill(pid := pool.run(task("os.getpid()")), signal.SIGKILL)
        wait_until_dead(pid)
        assert pool.run(task("7")) == 7


def test_answers_come_as_they_are_ready_and_leaving_ends_the_rest(start):
    with Pool(start, 2) as pool:
        pids = pool.map([task("os.getpid()")] * 2)
        with closing(pool.stream([task("time.sleep(3600)"), task("7")])) as answers:
            assert next(answers) == (1, 7)
    for pid in pids:
        wait_until_dead(pid)


@pytest.mark.parametrize("eager", [False, True])
def test_threads_share_a_pool(starts, eager):
    with Pool(starts["warm parent"], 2, eager=eager) as pool, ThreadPoolExecutor(6) as threads:
        answers = [*threads.map(pool.run, [task(f"{n}, os.getpid()") for n in range(60)])]
    assert [n for n, _ in answers] == [*range(60)] and len({pid for _, pid in answers}) <= 2


def test_a_dead_parent_is_replaced(starts):
    with Pool(starts["warm parent"], 2, eager=True) as pool:
        assert isinstance(pool.run(task("os.kill(os.getppid(), signal.SIGKILL), time.sleep(60)")), Lost)
        assert 7 in [pool.run(task("7")) for _ in range(2)]


def test_a_worker_that_never_starts_holds_up_no_task(starts):
    first, released = threading.Lock(), threading.Event()

    def start():
        if first.acquire(blocking=False):
            released.wait()
            raise WorkerLost
        return starts["warm parent"]()

    with ExitStack() as stack, Pool(start, 2, eager=True) as pool:
        stack.callback(released.set)
        assert [pool.run(task("7")) for _ in range(3)] == [7] * 3


def test_a_failure_to_start_is_raised():
    with Pool(lambda: 1 / 0, 2, eager=True) as pool, pytest.raises(WorkerLost, match=r"started: ZeroDivision"):
        pool.run(task("7"))


def test_closing_wakes_a_thread_that_waits(starts):
    with ThreadPoolExecutor() as threads:
        with Pool(starts["spawn"], 1) as pool:
            answer = threads.submit(pool.run, task("open('began', 'w'), time.sleep(3600)", None))
            while not Path("began").exists():
                time.sleep(0.01)
        assert isinstance(answer.result(60), Lost)
    with pytest.raises(WorkerLost, match="closed"):
        pool.run(task("7"))
