"""Distinct rollouts through `formalera gate`'s loop while its processes are killed at random.

    python benchmarks/gate/soak.py [--rollouts 2000] [--backend ray]

Each must get its own answer, in order. With Ray there are two nodes on this machine, and one is removed halfway.
Memory is the proportional set size of this process and the gate's.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import new_parser, positive, table

import formalera
from formalera.gate.client import lines

TASK = {"reference": "def reference(x): return x * 2", "args": ["x=f32[64]"]}
SOURCE = """\
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(X, Y):
    at_{number} = tl.arange(0, 64)
    tl.store(Y + at_{number}, tl.load(X + at_{number}) * {factor})

def run_{number}(x):
    y = torch.empty_like(x)
    kernel[(1,)](x, y)
    return y
"""


def rollout(number):
    """A line, and the result that it should get: a third are right, wrong and refused by the screen."""
    source = SOURCE.format(number=number, factor=3 if number % 3 == 1 else 2)
    source += "open\n" * (number % 3 == 2)
    return {"id": number, "source": source, **TASK}, "FAILED" if number % 3 else "PASSED"


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def descendants(pid):
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in map(int, read(pid, f"task/{thread}/children").split()):
                yield child
                yield from descendants(child)


def gate_processes(spared=()):
    """Those that were started from this process: parents, workers, nurseries and sandboxes."""
    ours = set(descendants(os.getpid())).difference(spared, *map(descendants, spared))
    return sorted(pid for pid in ours if "formalera.gate.service.parent" in read(pid, "cmdline"))


def megabytes(pids):
    rows = (row.split() for pid in pids for row in read(pid, "smaps_rollup").splitlines())
    return sum(int(row[1]) for row in rows if row[0] == "Pss:") // 1024


@contextmanager
def two_nodes():
    """Yields a function that removes the second."""
    import ray
    from ray.cluster_utils import Cluster

    from formalera.runtime.cluster import private_cluster

    with private_cluster():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False)
            second = cluster.add_node(num_cpus=1)
            ray.init(cluster.address, log_to_driver=False)
            yield lambda: cluster.remove_node(second, allow_graceful=False)
        finally:
            ray.shutdown()
            cluster.shutdown()


class Watcher:
    """Stands for standard output: checks each answer, and does its damage between them."""

    def __init__(self, total, kill_every, lose_node):
        self.total, self.kill_every, self.lose_node = total, kill_every, lose_node
        self.random, self.spared = random.Random(0), gate_processes()
        self.results, self.mistakes, self.memory, self.kills = Counter(), [], [], 0

    def write(self, text):
        if not text.strip():
            return
        answer, number = json.loads(text), self.results.total()
        self.results[answer["result"]] += 1
        if not self.is_right(answer, number):
            self.mistakes.append(answer)
        if number == self.total // 2 and self.lose_node:
            self.lose_node()
        if (number + 1) % max(self.total // 10, 1) == 0:
            self.memory.append((megabytes([os.getpid()]), megabytes(gate_processes(self.spared))))
        if self.random.randrange(self.kill_every) == 0:
            self.kill()

    def is_right(self, answer, number):
        is_its_own = answer["id"] == number and answer["kernel"] in ("", f"run_{number}")
        return is_its_own and answer["result"] == rollout(number)[1]

    def kill(self):
        """A parent takes seconds to replace, so it is picked less often."""
        pids = gate_processes(self.spared)
        forks = {child for pid in pids for child in descendants(pid)}
        if victims := sorted(forks) if self.random.randrange(25) else pids:
            with suppress(ProcessLookupError):
                os.kill(self.random.choice(victims), signal.SIGKILL)
                self.kills += 1

    def flush(self):
        pass


def soak(total, backend="local", kill_every=20, unconfined=False):
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        file.writelines(json.dumps(rollout(number)[0]).encode() + b"\n" for number in range(total))
        file.seek(0)
        watcher = Watcher(total, kill_every, stack.enter_context(two_nodes()) if backend == "ray" else None)
        gate = stack.enter_context(formalera.Gate(2, timeout=600, backend=backend, unconfined=unconfined))
        lines.score(gate, file, watcher)
    return watcher


def summary(watcher):
    def span(sizes):
        return f"{min(sizes)} to {max(sizes)} MiB"

    caller, workers = zip(*watcher.memory, strict=True)
    backend, killed, memory = "Local", f"{watcher.kills} processes", span(workers)
    if watcher.lose_node and (half := len(workers) // 2):
        backend, killed = f"Ray {version('ray').rpartition('.')[0]}, two nodes", f"{killed}, and one node halfway"
        memory = f"{span(workers[:half])}, then {span(workers[half:])} on one node"
    rows = {
        "Rollouts": f"{watcher.total:,}",
        "Killed": killed,
        "Answers wrong, missing or out of order": len(watcher.mistakes) + watcher.total - watcher.results.total(),
        "Memory of the workers": memory,
        "Memory of the caller, first and last": f"{caller[0]} and {caller[-1]} MiB",
    }
    return table(("Backend", backend), rows.items())


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--rollouts", type=positive, default=2000)
    parser.add_argument("--backend", choices=["local", "ray"], default="local")
    parser.add_argument("--unconfined", action="store_true", help="go on without seccomp or Landlock")
    options, start = parser.parse_args(), time.monotonic()
    watcher = soak(options.rollouts, options.backend, unconfined=options.unconfined)
    print(f"{watcher.results.total()} answers in {time.monotonic() - start:.0f} s: {dict(watcher.results)}")
    for name, sizes in zip(("caller", "gate"), zip(*watcher.memory, strict=True), strict=True):
        print(f"MiB of the {name}, after each tenth:", *sizes)
    print(*watcher.mistakes[:3], summary(watcher), sep="\n")
    raise SystemExit(bool(watcher.mistakes) or watcher.results.total() != options.rollouts)


if __name__ == "__main__":
    main()
