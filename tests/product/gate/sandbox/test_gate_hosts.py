"""Hosts that cannot confine, and Ray. A module that fails to import stands for the one, and a mock for the other."""

import importlib
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from rollouts import HONEST, SPEC, UNCONFINED, WRONG

import formalera
from formalera import adapters
from formalera.gate.client import rewards
from formalera.gate.messages import GateReply

MECHANISMS = {"landlock": "Landlock IS UNAVAILABLE.*Linux 5.13", "pyseccomp": "seccomp IS UNAVAILABLE.*libseccomp2"}


@pytest.fixture
def lacking(request, monkeypatch, tmp_path):
    """What the refusal says, in every process that is started from here on."""
    module = getattr(request, "param", "landlock")
    (tmp_path / f"{module}.py").write_text("raise ImportError('it is not installed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(rewards, "_SHARED", {})
    return f"{MECHANISMS[module]}.*--unconfined"


@pytest.mark.parametrize("lacking", MECHANISMS, indirect=True)
def test_the_gate_and_its_adapters_refuse_to_start(lacking):
    with pytest.raises(formalera.UsageError, match=lacking):
        formalera.Gate()
    with pytest.raises(formalera.UsageError, match=lacking):
        adapters.compute_score("triton", HONEST, SPEC)
    with pytest.raises(formalera.UsageError, match=lacking):
        adapters.trl_reward([""], [HONEST], spec=SPEC)
    with pytest.raises(formalera.UsageError, match="must be True or False"):
        adapters.trl_reward([""], [HONEST], spec=SPEC, unconfined=[False])


def test_the_command_exits_2_unless_told(lacking):
    Path("none.jsonl").touch()
    command = [sys.executable, "-m", "formalera", "gate", "none.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("error: the gate will not run")
    assert subprocess.run([*command, "--unconfined"], capture_output=True).returncode == 0


def test_unconfined_scores_and_says_once_what_is_exposed(lacking, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    with rewards.shared_gate(True), pytest.warns(RuntimeWarning) as warned:
        assert adapters.compute_score("triton", HONEST, SPEC, unconfined=True) == 1
        assert adapters.trl_reward([""], [WRONG], spec=SPEC, unconfined=True) == [0]
    assert sum("Landlock IS UNAVAILABLE" in str(warning.message) for warning in warned) == 1


@pytest.fixture
def ray(monkeypatch):
    """Its actors are objects of this process."""

    def actor(relay):
        return mock.Mock(start=SimpleNamespace(remote=relay.start), run=SimpleNamespace(remote=relay.run), relay=relay)

    ray = mock.Mock(name="ray")
    ray.is_initialized.side_effect = lambda: ray.init.called
    ray.remote = lambda **options: lambda kind: SimpleNamespace(remote=lambda *args: actor(kind(*args)))
    ray.get, ray.wait = lambda value, timeout=None: value, lambda values, timeout: (values, [])
    ray.kill, ray.exceptions.RayError = lambda handle: handle.relay._parent.close(), ConnectionError
    with mock.patch.dict(sys.modules, ray=ray):
        cluster = importlib.import_module("formalera.runtime.cluster")
    monkeypatch.setitem(sys.modules, cluster.__name__, cluster)
    monkeypatch.setattr(cluster, "ray", ray)
    monkeypatch.setattr(cluster, "private_cluster", ray.private_cluster)
    ray.private_cluster.return_value = nullcontext()
    return ray


@pytest.mark.parametrize("address", [None, "", " ", "\t\n", "local", " local "])
def test_no_address_starts_the_private_cluster(ray, monkeypatch, address):
    monkeypatch.delenv("RAY_ADDRESS", raising=False) if address is None else monkeypatch.setenv("RAY_ADDRESS", address)
    formalera.Gate(backend="ray").close()
    assert ray.private_cluster.called
    ray.init.assert_called_once_with("local", include_dashboard=False, log_to_driver=False)


def test_an_address_is_joined(ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "head.invalid:6379 ")
    formalera.Gate(backend="ray").close()
    assert not ray.private_cluster.called
    ray.init.assert_called_once_with("head.invalid:6379", log_to_driver=False)


def test_a_ray_node_that_cannot_confine_stops_the_batch(ray, lacking):
    with formalera.Gate(workers=1, backend="ray") as gate, pytest.raises(formalera.UsageError, match=lacking):
        gate.check_many([HONEST], spec=SPEC)


def test_a_lost_ray_actor_is_replaced_and_its_rollout_tried_again(ray):
    def get(value, timeout=None):
        if isinstance(value, GateReply) and not lost:
            lost.append(value)
            raise ConnectionError
        return value

    lost, ray.get = [], get
    with formalera.Gate(workers=1, backend="ray", unconfined=UNCONFINED) as gate:
        assert gate.check(HONEST, spec=SPEC).passed and lost
