"""Every mutant of the subjects, in an order that a seed decides."""

import ast
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from soundness.operators import OPERATORS
from soundness.subjects import Subject

UNCHANGED = "(unchanged)"


@dataclass(frozen=True)
class Mutant:
    subject: Subject
    operator: str = UNCHANGED
    line: int = 1
    start: int = 0  # In bytes, from the start of the line.
    old: str = ""
    new: str = ""

    @property
    def name(self) -> str:
        return f"{self.subject.name}:{self.line}:{self.start}: {self.old} -> {self.new}"

    @property
    def source(self) -> str:
        lines = self.subject.source.encode().splitlines(keepends=True)
        line = lines[self.line - 1]
        lines[self.line - 1] = line[: self.start] + self.new.encode() + line[self.start + len(self.old.encode()) :]
        return b"".join(lines).decode()


def _sites(tree: ast.Module) -> Iterator[tuple[ast.AST, ast.stmt, bool]]:
    """Each node, its top-level statement, and whether it is in a kernel."""
    for top in tree.body:
        parts: list[tuple[ast.AST, bool]] = [(top, False)]
        if isinstance(top, ast.FunctionDef):
            is_kernel = any("triton.jit" in ast.unparse(decorator) for decorator in top.decorator_list)
            parts = [*((d, False) for d in top.decorator_list), *((statement, is_kernel) for statement in top.body)]
        if getattr(top, "name", None) != "reference":
            yield from ((node, top, in_kernel) for part, in_kernel in parts for node in ast.walk(part))


def mutants_of(subject: Subject, name: str) -> list[Mutant]:
    operator, lines, found = OPERATORS[name], subject.source.encode().splitlines(), {}
    for node, top, in_kernel in _sites(ast.parse(subject.source)):
        if isinstance(node, ast.expr | ast.stmt) and (operator.in_kernels if in_kernel else operator.in_host):
            for new in operator.mutate(node, top):
                if new != ast.unparse(node):
                    old = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
                    bare = isinstance(node, ast.stmt) or new.replace(".", "_").isidentifier()
                    mutant = Mutant(subject, name, node.lineno, node.col_offset, old, new if bare else f"({new})")
                    found[mutant.name] = mutant
    return list(found.values())


def shuffled(subjects: Iterable[Subject], seed: int) -> Iterator[Mutant]:
    """Each round takes one more mutant for each subject and operator, so a prefix is spread evenly over both."""
    pairs = [(subject, operator) for subject in subjects for operator in OPERATORS]
    random.Random(seed).shuffle(pairs)
    left: list[list[Mutant]] = []
    for subject, operator in pairs:
        left.append(mutants_of(subject, operator))
        random.Random(f"{seed} {subject.name} {operator}").shuffle(left[-1])
        if left[-1]:
            yield left[-1].pop()
    while left := [mutants for mutants in left if mutants]:
        yield from (mutants.pop() for mutants in left)
