"""Generates Triton programs, and compares the verifier and its parts with real Triton on each.

    python benchmarks/generated/run.py [--count 200] [--seed 0] [--jobs 1] [--results FILE]

Needs no GPU, but uses one if there is one. Results are appended to FILE as they come, and a program that is already
there is not run again. Exits 1 on any disagreement.
"""

import contextlib
import io
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from soundness import experiment, machine, report
from soundness.report import Record
from soundness.resuming import options_of_a_run, resumed

from formalera._workers import Lost, Pool, Task
from generated import parts
from generated.programs import generate

_WARMING = ("warm 0", "warm 2")
_COMMONEST = 12


def _parts(*arguments: Any) -> Record:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # The kernel prints its types whenever it is compiled.
            return parts.check(*arguments)
    except Exception:
        return {"crash": traceback.format_exc(limit=-3)}


def records(names: Sequence[str], *, jobs: int = 1, timeout: float = 30) -> Iterator[Record]:
    size = 8 * jobs - 7
    for first in range(0, len(names), size):
        programs = [generate(name) for name in names[first : first + size]]
        judged = list(experiment.records(programs, jobs=jobs, timeout=timeout))
        with tempfile.TemporaryDirectory() as root, Pool(None, jobs) as pool:
            tasks = []
            for program, record in zip(programs, judged, strict=True):
                folder = Path(tempfile.mkdtemp(dir=root))
                may_race = record.get("kind") == "RACE" or record["detail"].startswith("race")
                tasks.append(Task(_parts, (program.subject, program.source, folder, may_race), 4 * timeout, folder))
            answers = pool.map(tasks)
        for program, record, answer in zip(programs, judged, answers, strict=True):
            found = {"crash": answer.death or "timed out"} if isinstance(answer, Lost) else answer
            yield record | found | {"mutant": program.subject.name, "edit": program.name}


def disagreements(found: Sequence[Record]) -> Iterator[str]:
    """Other than those of the verdict with the oracle."""
    for record in found:
        if "crash" in record:
            yield f"{record['mutant']}: the checks of the parts crashed: {record['crash']}"
        for name in parts.CHECKS:
            if text := record.get(name, {}).get("disagrees"):
                yield f"{record['mutant']}: {name} at {record['at']}: {text}"


def _lines(found: Sequence[Record]) -> Iterator[str]:
    yield from report.lines(found)
    reasons = [record["reason"] for record in found if record["verdict"] == "UNKNOWN"]
    yield f"decided: {1 - len(reasons) / len(found):.1%} of {len(found)}"
    for reason, count in Counter(re.sub(r"`.*?`|\S*\d\S*", "_", r)[:100] for r in reasons).most_common(_COMMONEST):
        yield f"{count:6} UNKNOWN: {reason}"
    yield ""
    for name in parts.CHECKS:
        counts = [record[name]["compared"] for record in found if "compared" in record.get(name, {})]
        yield f"{name}: {sum(counts)} agree, in {len(counts)} programs"
    yield f"on a GPU: {sum(r.get('device') == 'GPU' and 'compared' in r['values'] for r in found)} programs"
    listed = list(disagreements(found))
    yield f"disagreements: {len(listed)}"
    yield from (f"  {line}" for line in listed)


def main(arguments: list[str] | None = None) -> int:
    parser = options_of_a_run(__doc__, "programs", timeout=30)
    parser.add_argument("--show", metavar="SEED/N", help="print program N of a seed, and the options that verify it")
    options = parser.parse_args(arguments)
    if options.show is not None:
        program = generate(options.show)
        flags = [f"--arg '{arg}'" for arg in program.subject.args] + [f"--where '{w}'" for w in program.subject.where]
        print(f"# {' '.join(flags)}\n{program.source}", end="")
        return 0
    if not machine.SUPPORTED:
        parser.error("the oracle needs Triton 3.9")
    found = resumed(
        parser,
        options.results,
        [f"{options.seed}/{number}" for number in range(options.count)],
        lambda: experiment.warm_up(generate(name).subject for name in _WARMING),
        lambda left: records(left, jobs=options.jobs, timeout=options.timeout),
    )
    print(*_lines(found), sep="\n")
    return int(bool(report.false_passes(found) or report.unconfirmed(found) or list(disagreements(found))))


if __name__ == "__main__":
    sys.exit(main())
