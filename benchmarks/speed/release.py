"""The CPU time of the labelled cases, against that of an earlier release.

    git worktree add /tmp/release 3bd5649
    python benchmarks/speed/release.py [--allow-misses] /tmp/release [NAME ...]

Needs no GPU. Each checkout has a warm process, whose caches are emptied before each case. They take turns, so that the
machine's load falls on both alike. The cases are those that the release had too, and this checkout proves them in
floats as well. Exits 1 if a verdict is not the label's or a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import Figure, new_parser, print_figures
from labelled import SHIPPED, Case, read_cases

HERE = Path(__file__).resolve().parent
WARMING = ("corners/gelu_60", "corners/softplus_85")  # These load Z3 and Triton's compiler.


class Run(NamedTuple):
    seconds: float
    verdict: str


@contextmanager
def timer(checkout: Path) -> Iterator[Callable[[Case], Run]]:
    command, pipe = [sys.executable, str(HERE / "timed_checkout.py")], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=folder, env=environment, text=True) as process,
    ):

        def answer() -> object:
            return json.loads(process.stdout.readline() or sys.exit(f"the process for {checkout} ended"))

        def timed(case: Case) -> Run:
            request = {"path": str(case.path), "args": case.args, "where": case.where}
            print(json.dumps(request), file=process.stdin, flush=True)
            return Run(**answer())

        if not (loaded := Path(answer())).is_relative_to(checkout):
            sys.exit(f"{checkout} is not a checkout of Formalera: Python found {loaded}")
        yield timed


def is_as_labelled(case: Case, verdict: str) -> bool:
    return verdict == "PROVED" if case.expect == "PASSED" else {*verdict.split()} <= {case.expect, *case.also}


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the cases whose names contain one of these")
    options = parser.parse_args()
    release, cases = options.release.resolve(), read_cases(SHIPPED)
    names = [name for name in cases if (release / "tests" / "cases" / f"{name}.py").is_file()]
    if not (names := [name for name in names if any(part in name for part in options.names or [""])]):
        parser.error(f"{release} has no labelled case" + " with such a name" * bool(options.names))
    rows, lost = [], 0
    with timer(release) as before, timer(HERE.parents[1]) as now:
        for name in WARMING:
            before(cases[name]), now(cases[name])
        print(f"{'case':32}{'verdict':16}{'release':>9}{'now':>9}{'ratio':>7}")
        for number, name in enumerate(names):
            runs = {timed: timed(cases[name]) for timed in (before, now)[:: -1 if number % 2 else 1]}
            old, new = runs[before], runs[now]
            rows.append((old.seconds, new.seconds))
            lost += not (agrees := is_as_labelled(cases[name], new.verdict))
            note = f"   was {old.verdict}" * (old.verdict != new.verdict)
            note += "" if agrees else f"   labelled {cases[name].expect}"
            times = f"{old.seconds:9.3f}{new.seconds:9.3f}{new.seconds / old.seconds:7.2f}"
            print(f"{name:32}{new.verdict:16}{times}{note}", flush=True)

    figures = []
    for measure, summary, limit in ("in total", sum, 1 / 4), ("at the median", statistics.median, 1 / 2.5):
        old, new = map(summary, zip(*rows, strict=True))
        working = f"{new:.2f} s / {old:.2f} s"
        figures.append(Figure(f"CPU time / the release's, {measure}", new / old, limit, working=working))
    met = print_figures(figures, ("Verdicts as labelled", f"{len(rows) - lost} of {len(rows)}", "All"))
    return int(bool(lost) or not (met or options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
