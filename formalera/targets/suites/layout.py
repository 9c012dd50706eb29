"""Where each suite keeps a task's files."""

from __future__ import annotations

import os
from pathlib import Path

from formalera.runtime.errors import UsageError
from formalera.targets.suites.documents import Document, parsed, text_of, within
from formalera.targets.suites.solutions import SuiteSolution, solution_of
from formalera.targets.suites.workloads import workload_of


def read_solution(path: Path) -> SuiteSolution:
    def beside(name: str) -> str:
        file = path.parent / name
        with within(name):
            return text_of(file) if os.path.isfile(file) else ""

    with within(path):
        document = parsed(text_of(path))
        if "axes" in document:
            raise UsageError("it is a definition; give it as --reference, and name a solution as the target")
        return solution_of(document, beside)


def definition_for(path: Path, solution: SuiteSolution) -> Path:
    """Beside it, or else by its name in the data set that holds it."""
    if os.path.isfile(near := path.parent / "definition.json"):
        return near
    for folder in path.absolute().parents:
        for found in sorted(folder.glob("definitions/**/*.json")):
            if found.stem == solution.definition:
                return found
    raise UsageError(f"{path}: there is no definition.json beside it; name its definition with --reference")


def read_definition(path: Path) -> Document:
    """With its workloads: those beside it, or at the same place under `workloads` as it has under `definitions`."""
    with within(path):
        document = parsed(text_of(path))
        if "sources" in document:
            raise UsageError("it is a solution, and not a definition")
    whole = path.absolute()
    roots = (folder for folder in whole.parents if folder.name == "definitions")
    places = [root.with_name("workloads") / whole.relative_to(root).with_suffix(".jsonl") for root in roots]
    file = next(filter(os.path.isfile, [path.with_name("workload.jsonl"), *places]), None)
    if file is None:
        return document
    workloads = []
    with within(file):
        for number, line in enumerate(text_of(file).split("\n"), 1):
            with within(f"line {number}"):
                if line.strip("\ufeff\x1a \t"):
                    workloads.append(parsed(line))
                    workload_of(workloads[-1])
    return {**document, "workloads": workloads}
