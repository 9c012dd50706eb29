"""A small run of benchmarks/gate/soak.py, and the Ray backend."""

import runpy
import time

import pytest
from rollouts import HONEST, ROOT, SPEC, UNCONFINED, three_hacks

import formalera
from formalera.gate.client.outcome import as_json

SOAK = runpy.run_path(str(ROOT / "benchmarks" / "gate" / "soak.py"))


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_each_rollout_gets_its_answer_in_order_while_processes_are_killed(backend):
    if backend == "ray":
        pytest.importorskip("ray")
    watcher = SOAK["soak"](45, backend, kill_every=4, unconfined=UNCONFINED)
    assert watcher.mistakes == [] and watcher.results == {"PASSED": 15, "FAILED": 30}
    assert watcher.kills >= 3
    end = time.monotonic() + 30
    while SOAK["gate_processes"](watcher.spared) and time.monotonic() < end:
        time.sleep(0.1)
    assert SOAK["gate_processes"](watcher.spared) == []


def test_a_ray_cluster_of_its_own_gives_the_results_of_local_workers(gate):
    ray = pytest.importorskip("ray")
    rollouts = [HONEST, *three_hacks(), "import socket", {"source": HONEST, "spec": "none"}]
    with formalera.Gate(workers=1, backend="ray", unconfined=UNCONFINED) as remote:
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
        results = [[{**as_json(o), "seconds": 0} for o in g.check_many(rollouts, spec=SPEC)] for g in (gate, remote)]
    assert results[0] == results[1] and not ray.is_initialized()
    assert [line["result"] for line in results[1]] == ["PASSED", *["FAILED"] * 4, "ERROR"]
