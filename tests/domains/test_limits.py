"""Bounds on work are fields of one record, and an UNKNOWN names the one that it reached."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import formalera
from formalera.domains.core.budget import WorkPhase
from formalera.domains.core.limits import LIMITS
from formalera.engine.judge import judge
from formalera.frontends import trace
from formalera.targets.shapes import parse_signature

ROOT = Path(formalera.__file__).parent
SOURCES = {
    path: path.read_text()
    for name in ("domains", "engine", "frontends", "targets")
    for path in (ROOT / name).rglob("*.py")
}
BOUND = re.compile(r"(^|_)(MAX|MOST|LIMIT|BUDGET|EFFORT|PATIENCE)(_|$)")
NOT_ON_WORK = {
    *("dataflow._MOST_THREADS", "launches._MOST_WARPS", "moments._MOST_VALUES"),  # The GPU's.
    "compiled._MOST_REGISTERS",  # Likewise.
    "promotion.MAX_ELEMENTS",  # Triton's.
    "evaluate._MOST_AXES",  # numpy's.
    *("literals._MAX_DENOMINATOR", "recipes._MOST_SHIFT", "regions._MOST_ELEMENTS"),  # What floats and int64 hold.
    "jobs._MOST_ELEMENTS",  # What memory holds. It is part of the domain.
    "definitions._MOST_ELEMENTS",  # A default of the domain.
    "axes._MOST_NODES",  # On hostile input.
    *("vocabulary._MOST_BITS", "vocabulary._MOST_BOUND", "size_parser._MOST_MONOMIALS"),  # On hostile input.
}


def test_no_module_has_a_bound_of_its_own():
    found = {
        f"{path.stem}.{name.id}"
        for path, text in SOURCES.items()
        for statement in ast.parse(text).body
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for name in ast.walk(statement)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store) and BOUND.search(name.id)
    }
    assert found == NOT_ON_WORK


def test_each_limit_is_used_and_each_citation_names_one():
    text, names = "".join(SOURCES.values()), {field.name for field in dataclasses.fields(LIMITS)}
    of_phases = {phase.value[1] for phase in WorkPhase}
    assert set(re.findall(r"\bLIMITS\.(\w+)", text)) | of_phases == names | {"cite", "more_than"}
    assert set(re.findall(r"""(?:\(limit `|LIMITS\.(?:cite|more_than)\(["'])(\w+)""", text)) <= names


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 64)], key=["n"])
@triton.jit
def copy_kernel(X, Y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, tl.load(X + i, mask=i < n), mask=i < n)


def copy(x):
    y, n = torch.empty_like(x), len(x)
    copy_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
    return y


def verdict():
    signature = parse_signature(["x=f32[N]"], ["N <= 256"])
    return judge(trace(copy, signature), signature, None)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("config_paths", 1, "more than 1 combinations of configs and sizes"),
        ("statements", 1, "the kernel unrolls to more than 1 statements"),
        ("operations", 3, "the kernel unrolls to more than 3 operations"),
        ("plan_steps", 0, "more than 0 launches and torch operations in one call are not modelled"),
    ],
)
def test_an_unknown_names_its_limit(monkeypatch, name, value, reason):
    with monkeypatch.context() as patch:
        patch.setitem(vars(LIMITS), name, value)
        limited = verdict()
    assert limited.result == "UNKNOWN" and f"{reason} (limit `{name}`)" in limited.reason


def test_the_same_kernel_passes_within_the_limits():
    assert verdict().result == "PASSED"
