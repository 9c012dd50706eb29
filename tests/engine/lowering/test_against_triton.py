"""Trace, lower and replay must give what real Triton gives, or a lowering bug would confirm its own witnesses.

The oracle is a GPU where there is one, and otherwise Triton's interpreter. Where the interpreter
differs from compiled code, a case carries its values, and a GPU checks those too.
"""

import os
import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from triton_builtins import BUILTINS, OPAQUE
from triton_case import SIZE
from triton_rules import RULES

from formalera import frontends
from formalera.domains.core.dtypes import DTYPES
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import const, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.errors import Split
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.signature import Buffer, Contents, Signature
from formalera.engine.ir.stage import Stage
from formalera.engine.lowering import lower
from formalera.engine.refute.replay import PATTERNS, Inputs, Replay

RELEASE = tuple(map(int, version("triton").split(".")[:2]))
CASES = [case for case in RULES + BUILTINS if case.since <= RELEASE < case.before]
N = var("N")
SIZES = {N: SIZE}


def inputs_of(case):
    def tensor(name, description):
        dtype, *ends = description.split()
        return Buffer(name, DTYPES[dtype], (N,), contents=Contents(*(const(int(e)) for e in ends)) if ends else None)

    tensors = tensor("x", case.x), tensor("y", case.y or case.x)
    return Inputs(Signature(tensors, (N,), (N >= SIZE) & (N <= 4 * SIZE)), SIZES, PATTERNS[0])


def arrays_of(case):
    inputs = inputs_of(case)
    return [(t.dtype.name, inputs.read(t.name, [np.arange(SIZE)])) for t in inputs.signature.tensors]


def stage_of(plan, step, buffers, facts):
    if isinstance(step, Compute):
        return Stage(step)
    (variant,) = step.variants
    try:
        return Stage(step, variant, lower(plan, step, variant, buffers, facts).program)
    except Split as split:
        side = split.condition if evaluate(split.condition, SIZES) else ~split.condition
        return stage_of(plan, step, buffers, facts.assume(side))


def replayed(case, path):
    inputs = inputs_of(case)
    trace = frontends.trace(frontends.load_module(path).host, inputs.signature)
    (plan,) = [plan for plan in trace.plans if evaluate(plan.region, SIZES)]
    assert plan.halt is None
    buffers = {tensor.name: tensor for tensor in (*inputs.signature.tensors, *plan.buffers)}
    replay = Replay(buffers, [stage_of(plan, step, buffers, Facts.of(plan.region)) for step in plan.steps], inputs)
    (output,) = plan.outputs
    cells = replay.read(output, np.indices([evaluate(size, SIZES) for size in output.sizes]))
    assert not [violation.detail for run in replay.runs.values() for violation in run.violations]
    assert not cells.undefined.any(), cells.origin(np.argmax(cells.undefined))
    return cells


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    paths = {case.name: folder / f"case_{number}.py" for number, case in enumerate(CASES)}
    assert len(paths) == len(CASES)
    for case in CASES:
        paths[case.name].write_text(case.source)
    return paths


@pytest.fixture(scope="module")
def oracle(paths, tmp_path_factory, record_testsuite_property):
    """What real Triton returns for each case that it is an oracle for."""
    import torch

    on_gpu = torch.backends.cuda.is_built() and torch.cuda.is_available()
    record_testsuite_property("oracle", "GPU" if on_gpu else "interpreter")
    cases = [case for case in CASES if on_gpu or case.interpretable]
    shards = min(8, os.cpu_count()) if on_gpu else 1  # Compiling is the slow part.
    folder, script = tmp_path_factory.mktemp("oracle"), Path(__file__).with_name("triton_oracle.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0" if on_gpu else "1"}
    processes = []
    for shard in range(shards):
        jobs = {case.name: (str(paths[case.name]), arrays_of(case)) for case in cases[shard::shards]}
        (folder / f"{shard}.in").write_bytes(pickle.dumps(("cuda" if on_gpu else "cpu", jobs)))
        command = [sys.executable, script, folder / f"{shard}.in", folder / f"{shard}.out"]
        processes.append(subprocess.Popen(command, env=environment))
    assert not any([process.wait() for process in processes])  # noqa: C419
    return {name: value for out in folder.glob("*.out") for name, value in pickle.loads(out.read_bytes()).items()}


def assert_agree(actual, desired, case, what):
    assert np.shape(actual) == np.shape(desired)
    if case.tolerance:
        np.testing.assert_allclose(actual, desired, rtol=case.tolerance, atol=case.tolerance, err_msg=what)
    else:
        np.testing.assert_array_equal(actual, desired, err_msg=what)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_replay_agrees_with_triton(case, paths, oracle):
    results = {"Triton": oracle[case.name]} if case.interpretable or case.name in oracle else {}
    if isinstance(crash := results.get("Triton"), str):
        if RELEASE < (3, 9) and "InterpreterError" in crash:
            pytest.skip(f"this release's interpreter cannot run it: {crash.splitlines()[-1]}")
        pytest.fail(crash)
    cells = replayed(case, paths[case.name])
    assert not cells.unmodelled.any(), cells.origin(np.argmax(cells.unmodelled))
    results["the replay"] = cells.values
    if not case.interpretable:
        x, y = (values[:16] for _, values in arrays_of(case))
        rows = case.expected or [eval(text, {"np": np, "x": x, "y": y}) for text in case.reference]
        for who, values in results.items():
            for text, got, row in zip(case.expressions, values, map(np.atleast_1d, rows), strict=True):
                assert_agree(got[: len(row)], row, case, f"{who}: {text}")
    if "Triton" in results:
        for text, ours, theirs in zip(case.expressions, results["the replay"], results["Triton"], strict=False):
            if case.returns == "out":
                assert_agree(ours, theirs, case, text)
        assert_agree(results["the replay"], results["Triton"], case, case.name)


@pytest.mark.parametrize("case", OPAQUE, ids=lambda case: case.name)
def test_an_opaque_value_is_unmodelled(case, tmp_path):
    path = tmp_path / "opaque.py"
    path.write_text(case.source)
    cells = replayed(case, path)
    assert cells.unmodelled[0, 0] and not cells.unmodelled[0, 16:].any()
