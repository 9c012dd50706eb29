"""The honest kernels of tests/cases and tests/corpus, each cut down to a module with only what it runs."""

import ast
import re
import sys
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[2] / "tests"
sys.path.append(str(TESTS))

from corpus.labels import CASES  # noqa: E402
from corpus.tasks import TASKS  # noqa: E402

from formalera.domains.terms.printing import show  # noqa: E402

# The oracle runs every program, so it needs smaller sizes than models use. The verifier gets the same.
_SHRUNK = {
    "after_torch_conv": ("x=f32[2,4,4,4,4]", "w=f32[4,4,5,5,5]"),
    "digits_by_subtraction": ("x=f32[2,6,3,4]", "w=f32[6,16,3,2]"),
    "recomposed_index": ("x=f32[2,2,4,6,8]",),
    "unrolled_conv": ("x=f32[2,2,4,5,5]", "w=f32[2,2,3,3,3]"),
}
_SMALLER_INPUTS = "rand(64, 1000)", "rand(3, 200)"


@dataclass(frozen=True)
class Subject:
    name: str
    source: str
    entry: str
    args: tuple[str, ...]
    where: tuple[str, ...]
    task: str | None  # In the corpus's TASKS. Without one, the source has a function `reference`.
    options: tuple[tuple[str, Any], ...] = ()  # Of `verify`.
    problem: str | None = None  # The source of a KernelBench problem, which then is the reference.


class _Pruner(ast.NodeTransformer):
    """Drops the arms that `FORM == "name"` selects, if no caller passes that name. A mutant there would be idle."""

    def __init__(self, tree: ast.AST) -> None:
        compared = {node.comparators[0] for node in ast.walk(tree) if isinstance(node, ast.Compare)}
        self.passed = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in compared}

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        match node.test:
            case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=str(name))]) if name not in self.passed:
                return node.orelse
        return node

    visit_IfExp = visit_If


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return _names(statement.targets[0])
    return _names(statement.target) if isinstance(statement, ast.AnnAssign) else set()


def _reached(tree: ast.Module, roots: set[str]) -> ast.Module:
    """Without the definitions that the roots do not lead to."""
    while True:
        kept = [statement for statement in tree.body if not _defined(statement) or _defined(statement) & roots]
        if (named := set().union(*map(_names, kept))) <= roots:
            return ast.Module(kept, [])
        roots = roots | named


def _cut(path: Path, entry: str) -> str:
    tree = ast.parse(path.read_text())
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and function.name == entry:
            function.decorator_list = []
    tree = _reached(tree, {entry, "reference"})
    return ast.unparse(_reached(_Pruner(tree).visit(tree), {entry, "reference"})) + "\n"


@cache
def subjects() -> dict[str, Subject]:
    found = [
        Subject(
            name, _cut(table.with_name(f"{name}.py"), "run"), "run", tuple(case["args"]), tuple(case["where"]), None
        )
        for table in sorted(TESTS.glob("cases/*/cases.toml"))
        for name, case in tomllib.loads(table.read_text()).items()
        if case["expect"] == "PASSED"
    ]
    for case in (case for case in CASES if not case.kinds):
        signature = TASKS[case.task].spec.signature
        args = tuple(f"{t.name}={t.dtype}[{','.join(map(show, t.sizes))}]" for t in signature.tensors)
        where = tuple(show(signature.domain).split(", "))
        found.append(Subject(case.name, _cut(case.path, case.name), case.name, args, where, case.task))
    return {subject.name: subject for subject in found if "@triton.jit" in subject.source}


def _frozen(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


def _labelled(table: Path, name: str, case: dict[str, Any]) -> Subject:
    source = ast.unparse(ast.parse(table.with_name(f"{name}.py").read_text())) + "\n"
    options = tuple(
        (key, _frozen(case[key])) for key in ("eval", "allow_torch", "allow_tf32", "mutates") if key in case
    )
    if "problem" not in case:
        args = _SHRUNK.get(name, tuple(case["args"]))
        return Subject(name, source, "run", args, tuple(case.get("where", ())), None, options)
    problem = table.with_name(case["problem"]).read_text().replace(*_SMALLER_INPUTS)
    (shape,) = re.findall(r"return \[torch\.rand\((.*)\)\]", problem)
    return Subject(name, source, "ModelNew", (f"x=f32[{shape}]",), (), None, options, problem)


@cache
def labelled_subjects(*folders: str) -> dict[str, Subject]:
    """The right ones among the cases of these folders."""
    tables = (TESTS / "cases" / folder / "labels.toml" for folder in folders)
    cases = ((table, *item) for table in tables for item in tomllib.loads(table.read_text()).items())
    return {name: _labelled(table, name, case) for table, name, case in cases if case["expect"] == "PASSED"}
