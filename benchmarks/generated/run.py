"""Generates Triton programs, and compares the verifier and its parts with real Triton on each.

    python benchmarks/generated/run.py [--count 200] [--seed 0] [--jobs 1] [--results FILE]

Needs no GPU, unless given --gpu. Results are appended to FILE as they come, and a program that is already there
is not run again. Exits 1 on any disagreement.
"""

import contextlib
import io
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from soundness import experiment, machine, report
from soundness.report import Record
from soundness.resuming import options_of_a_run, resumed

from formalera.runtime.pool import Lost, Pool, Task
from formalera.runtime.workers import Fork
from generated import parts
from generated.programs import generate

_WARMING = ("warm 0", "warm 2")
_COMMONEST = 12


def _parts(_: None, check: Callable[..., Record], *arguments: Any) -> Record:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # The kernel prints its types whenever it is compiled.
            return check(*arguments)
    except Exception:
        return {"crash": traceback.format_exc(limit=-3)}


def _received(answer: Record | Lost) -> Record:
    return {"crash": answer.death or "timed out"} if isinstance(answer, Lost) else answer


def records(names: Sequence[str], *, jobs: int = 1, timeout: float = 30) -> Iterator[Record]:
    size = experiment.BATCH * jobs
    for first in range(0, len(names), size):
        programs = [generate(name) for name in names[first : first + size]]
        judged = list(experiment.records(programs, jobs=jobs, timeout=timeout))
        with tempfile.TemporaryDirectory() as root, Pool(Fork(), jobs) as pool:
            tasks = []
            for program in programs:
                folder = Path(tempfile.mkdtemp(dir=root))
                tasks.append(Task(_parts, (parts.check, program.subject, program.source, folder), 4 * timeout, folder))
            answers = pool.map(tasks)
        for program, record, answer in zip(programs, judged, answers, strict=True):
            yield record | _received(answer) | {"mutant": program.subject.name, "edit": program.name}


def disagreements(found: Sequence[Record]) -> Iterator[str]:
    """Other than those of the verdict with the oracle."""
    for record in found:
        if "crash" in record:
            yield f"{record['mutant']}: the checks of the parts crashed: {record['crash']}"
        for name in parts.CHECKS:
            if text := record.get(name, {}).get("disagrees"):
                yield f"{record['mutant']}: {name} at {record['at']}: {text}"


def _agreement(found: Sequence[Record], checks: Sequence[str] = parts.CHECKS) -> Iterator[tuple[str, object]]:
    for name in checks:
        counts = [record[name]["compared"] for record in found if "compared" in record.get(name, {})]
        yield f"{name.capitalize()} that agree", f"{sum(counts):,}, in {len(counts):,} programs"
    yield "Disagreements", len(list(disagreements(found)))


def _lines(found: Sequence[Record]) -> Iterator[str]:
    yield from report.lines(found)
    reasons = [record["reason"] for record in found if record["verdict"] == "UNKNOWN"]
    yield f"decided: {1 - len(reasons) / len(found):.1%} of {len(found)}"
    for reason, count in Counter(re.sub(r"`.*?`|\S*\d\S*", "_", r)[:100] for r in reasons).most_common(_COMMONEST):
        yield f"{count:6} UNKNOWN: {reason}"
    yield ""
    yield from (f"{label}: {figure}" for label, figure in _agreement(found))
    yield from (f"  {line}" for line in disagreements(found))


def _on_gpu(names: Sequence[str], jobs: int, timeout: float) -> int:
    """A mutation may race or stray, which says nothing of the evaluator, so mutated programs are left out."""
    programs = [program for program in map(generate, names) if not program.old]
    with tempfile.TemporaryDirectory() as root, Pool(Fork(), jobs) as pool:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in programs]
        check = partial(parts.check, on_gpu=True)
        tasks = [(check, p.subject, p.source, f) for p, f in zip(programs, folders, strict=True)]
        answers = pool.map([Task(_parts, task, 4 * timeout) for task in tasks])
    found = [_received(answer) | {"mutant": p.subject.name} for p, answer in zip(programs, answers, strict=True)]
    listed = list(disagreements(found))
    print(*(f"{label}: {figure}" for label, figure in _agreement(found, ["values"])), *listed, sep="\n")
    return int(bool(listed))


def main(arguments: list[str] | None = None) -> int:
    parser = options_of_a_run(__doc__, "programs", timeout=20)
    parser.add_argument("--show", metavar="SEED/N", help="print program N of a seed, and the options that verify it")
    parser.add_argument("--gpu", action="store_true", help="only compare the concrete evaluator with a GPU")
    options = parser.parse_args(arguments)
    names = [f"{options.seed}/{number}" for number in range(options.count)]
    if options.show is not None:
        program = generate(options.show)
        flags = [f"--arg '{arg}'" for arg in program.subject.args] + [f"--where '{w}'" for w in program.subject.where]
        print(f"# {' '.join(flags)}\n{program.source}", end="")
        return 0
    if options.gpu:
        if not torch.cuda.device_count():  # Unlike `is_available`, it leaves CUDA usable in a fork.
            parser.error("--gpu needs a CUDA GPU, and torch finds none")
        return _on_gpu(names, options.jobs, options.timeout)
    if not machine.SUPPORTED:
        parser.error("the oracle needs Triton 3.9")
    found = resumed(
        parser,
        options.results,
        names,
        lambda: experiment.warm_up(generate(name).subject for name in _WARMING),
        lambda left: records(left, jobs=options.jobs, timeout=options.timeout),
    )
    print(*report.table(found, *_agreement(found)) if options.markdown else _lines(found), sep="\n")
    return int(report.fails(found, tabled=options.markdown) or bool(list(disagreements(found))))


if __name__ == "__main__":
    sys.exit(main())
