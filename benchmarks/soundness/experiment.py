"""Puts each mutant to the verifier and to the oracle, in separate processes that each serve a batch."""

import importlib.util
import re
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

import formalera
from formalera import frontends
from formalera.domains.core.budget import OutOfTime, deadline
from formalera.domains.terms import var
from formalera.engine.ir.verdict import Verdict, Witness
from formalera.engine.judge import judge
from formalera.engine.refute.replay import Inputs, Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.runtime.pool import Lost, Pool, Task
from formalera.runtime.workers import Fork
from formalera.targets.shapes import parse_signature
from soundness import machine, oracle
from soundness.mutants import Mutant
from soundness.subjects import TASKS, Subject
from soundness.trials import MOST_ELEMENTS, Call, Trial, trials

Record = dict[str, Any]
BATCH = 24  # For each job.
_MEMORY = 4 << 30  # On top of what the parent has mapped.
_WITNESS_ELEMENTS = 10 * MOST_ELEMENTS
_CLAIM = re.compile(r"\w+\[([\d, ]*)\]: kernel (-?\d[^\s,]*), spec (-?\d[^\s,;]*)")
_STATUS = {"wrong": "confirmed", "not shown wrong": "not confirmed", "could not run": "not run"}


@cache
def _confine() -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _since(start: float) -> float:
    return round(time.process_time() - start, 2)


def _problem_beside(path: Path, source: str) -> Path:
    (problem := path.with_stem(f"{path.stem}_problem")).write_text(source)
    return problem


def _as_function(kind: Any, *, training: bool) -> oracle.Function:
    """As KernelBench builds and calls a module."""

    def call(x: torch.Tensor) -> Any:
        with torch.no_grad():
            with torch._C.DisableTorchFunction():
                torch.manual_seed(0)
                module = kind().train(training)
                module = module.double() if x.dtype == torch.float64 else module
            return module(x)

    return call


def verdict_on(subject: Subject, path: Path, timeout: float | None) -> Verdict:
    try:
        with deadline(timeout), chdir(path.parent):
            module = frontends.load_module(path)
            options: dict[str, Any] = {**dict(subject.options), "no_cache": True}
            if subject.problem:
                return (
                    formalera.verify(path, reference=_problem_beside(path, subject.problem), **options)
                    .results[0]
                    ._verdict
                )
            if subject.task is None:
                options |= {"args": subject.args, "where": subject.where}
                return formalera.verify(module.run, reference=module.reference, **options).results[0]._verdict
            spec = TASKS[subject.task].spec
            return judge(
                frontends.trace(getattr(module, subject.entry), spec.signature), spec.signature, spec, frontends.BUILDS
            )
    except OutOfTime:
        return Verdict("UNKNOWN", reason="timed out")


def _trial_of(witness: Witness, subject: Subject) -> Trial:
    """The witness as plain data."""
    draw, claim = witness.draw, None
    if draw is None or Call(subject.args, subject.where).elements(witness.sizes) > _WITNESS_ELEMENTS:
        return Trial(witness.sizes, programs=witness.programs)
    if match := _CLAIM.match(witness.shows):
        claim = tuple(map(int, re.findall(r"\d+", match[1]))), float(match[2]), float(match[3])
    signature, sizes = parse_signature(subject.args, subject.where), {var(n): s for n, s in witness.sizes.items()}
    inputs = Inputs(signature, sizes, Pattern.of(draw), draw.overrides)
    shapes = {tensor.name: numbers(tensor.sizes, sizes) for tensor in signature.tensors}
    given = {name: np.broadcast_to(inputs.read(name, np.ix_(*map(range, s))), s).copy() for name, s in shapes.items()}
    return Trial(witness.sizes, programs=witness.programs, given=given, claim=claim)


def _verify(_: None, subject: Subject, path: Path, timeout: float) -> tuple[Record, Trial | None]:
    _confine()
    start = time.process_time()
    try:
        verdict = verdict_on(subject, path, timeout)
    except Exception as error:
        verdict = Verdict("UNKNOWN", reason=f"raised {error!r}")
    record = {"verdict": verdict.result, "reason": verdict.reason, "assumptions": verdict.assumptions}
    record["cpu"] = _since(start)
    if not verdict.faults:
        return record, None
    fault = verdict.faults[0]
    record |= {"kind": fault.kind, "reason": fault.message}
    if subject.problem or not fault.witnesses:
        return record, None
    witness = fault.witnesses[0]
    trial = replace(_trial_of(witness, subject), loss=fault.kind == "PRECISION")
    return record | {"sizes": dict(witness.sizes), "shows": witness.shows}, trial


def _imported(path: Path) -> ModuleType:
    found: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def examine(_: None, subject: Subject, path: Path, witness: Trial | None) -> Record:
    _confine()
    machine.install()
    start = time.process_time()
    try:
        module = _imported(path)
    except Exception as error:
        return {"oracle": "wrong", "detail": f"raises: on import, {error!r}"}
    if subject.problem:
        kinds = module.ModelNew, _imported(_problem_beside(path, subject.problem)).Model
        function, reference = (_as_function(kind, training=not dict(subject.options).get("eval")) for kind in kinds)
    else:
        function = getattr(module, subject.entry)
        reference = TASKS[subject.task].reference if subject.task else module.reference
    given = function, reference, Call(subject.args, subject.where, dict(subject.options).get("mutates", ()))
    record, opinion = {}, None
    if witness is not None:
        opinion = oracle.confirm(*given, witness)
        record["witness"] = _STATUS[opinion.result]
    if opinion is None or opinion.result != "wrong":
        opinion = oracle.examine(*given, trials(given[2], path.read_text()))
    record["oracle_cpu"] = _since(start)
    return record | {"oracle": opinion.result, "detail": opinion.detail, "runs": opinion.runs}


def warm_up(subjects: Iterable[Subject]) -> None:
    """Pays before the forks for what is loaded on first use."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for subject in subjects:
            (path := Path(folder, f"{subject.name}.py")).write_text(subject.source)
            module = frontends.load_module(path)
            formalera.verify(module.run, reference=module.reference, args=subject.args, where=subject.where)


def records(mutants: Iterable[Mutant], *, jobs: int = 1, timeout: float = 60) -> Iterator[Record]:
    def lost(answer: Lost) -> str:
        return f"the process {answer.death or 'timed out'}"

    mutants = iter(mutants)
    while batch := list(islice(mutants, BATCH * jobs)):
        with tempfile.TemporaryDirectory() as folder, Pool(Fork(), jobs) as pool:
            paths = [Path(folder, f"mutant_{number}.py") for number in range(len(batch))]
            for mutant, path in zip(batch, paths, strict=True):
                path.write_text(mutant.source)
            pairs = [(mutant.subject, path) for mutant, path in zip(batch, paths, strict=True)]
            answers = pool.map([Task(_verify, (*pair, timeout), timeout + 5, "verifier") for pair in pairs])
            verdicts = [
                ({"verdict": "UNKNOWN", "reason": lost(a)}, None) if isinstance(a, Lost) else a for a in answers
            ]
            tasks = [(*pair, witness) for pair, (_, witness) in zip(pairs, verdicts, strict=True)]
            opinions = pool.map([Task(examine, task, 2 * timeout, "oracle") for task in tasks])
        for mutant, (verdict, _), opinion in zip(batch, verdicts, opinions, strict=True):
            opinion = {"oracle": "could not run", "detail": lost(opinion)} if isinstance(opinion, Lost) else opinion
            yield {"mutant": mutant.name, "operator": mutant.operator, **verdict, **opinion}
