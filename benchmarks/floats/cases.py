"""Verifies tests/cases/floats, and measures what the proof in floats costs there and on the other labelled cases.

    python benchmarks/floats/cases.py [--allow-misses] [--no-cost] [NAME ...]
    python benchmarks/floats/cases.py --export FOLDER     then, on a GPU: python FOLDER/confirm.py

Exits 1 if a faulty case passes, an honest one fails or a target is missed.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import MISSED, Figure, new_parser, positive, print_figures, table
from labelled import SHIPPED, Case, read_cases, verdict, verify_cases

import formalera
from formalera.api.tasks import warm_up
from formalera.reports.repro import script
from formalera.runtime.store import Store

CASES = read_cases(SHIPPED / "floats", "labels.toml")
_MOST_ELEMENTS = 1 << 26  # Of an input that is exported. A long sum needs more than a user's script holds.


def timed(
    cases: dict[str, Case], jobs: int, timeout: int, reals: bool = False
) -> tuple[Sequence[formalera.Result], float]:
    """The results, and the CPU time of this process and its workers."""
    for name, case in cases.items() if reals else ():
        options = {key: value for key, value in case.options.items() if key != "tolerance"}  # A claim in floats.
        cases = cases | {name: case._replace(options=options | {"reals": True})}
    start = sum(os.times()[:4])
    return verify_cases(cases, (), jobs, timeout), sum(os.times()[:4]) - start


def export(results: Sequence[formalera.Result], folder: Path) -> None:
    """The script of `explain --repro` for each faulty case's first finding, beside the case."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("confirm.py"), folder)
    for result in results:
        shutil.copy(CASES[result.kernel].path, folder)
        for finding in result.findings[:1]:
            record = Store(Path.cwd()).finding(int(finding.id.removeprefix("F-")))
            try:
                with mock.patch.object(script, "_MOST_ELEMENTS", _MOST_ELEMENTS):
                    script.write_script(folder / f"repro_{result.kernel}.py", finding.id, record)
            except formalera.UsageError as error:
                print(f"{result.kernel} has no script: {error}")


def _share(measure: str, count: int, total: int, least: float) -> tuple[str, str, str]:
    return measure, f"{count} of {total}", f"At least {least:.0%}" + ("" if count >= least * total else f": {MISSED}")


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the cases whose names contain one of these")
    parser.add_argument("--jobs", type=positive, default=1, help="processes at a time (1)")
    parser.add_argument("--timeout", type=positive, default=120, help="seconds to verify each (120)")
    parser.add_argument("--no-cost", action="store_true", help="leave out the other labelled cases and --reals")
    parser.add_argument(
        "--export", type=lambda text: Path(text).resolve(), metavar="FOLDER", help="write the witnesses"
    )
    options = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if any(part in name for part in options.names or [""])}
    if not cases:
        parser.error("no case has such a name")
    warm_up()
    figures, times, limits = [], [], (options.jobs, options.timeout)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results, seconds = timed(cases, *limits)
        honest = [result for result in results if cases[result.kernel].expect == "PASSED"]
        faulty = [result for result in results if cases[result.kernel].expect != "PASSED"]
        if options.export:
            export(faulty, options.export)
        if not options.no_cost:
            plain = timed(cases, *limits, reals=True)[1]
            times.append(("CPU time of these cases, in floats / with `reals`", f"{seconds:.0f} s / {plain:.0f} s", ""))
            full, plain = (timed(read_cases(SHIPPED), *limits, reals=reals)[1] for reals in (False, True))
            working = f"{full:.0f} s / {plain:.0f} s"
            figures.append(Figure("The same for the other labelled cases", full / plain, 1.3, working=working))

    passed, failed, unknown = (sum(r.result == word for r in faulty) for word in ("PASSED", "FAILED", "UNKNOWN"))
    accused = sum(result.result == "FAILED" for result in honest)
    rows = [
        ("Faulty cases that pass", f"{passed} of {len(faulty)}", "None"),
        _share("Faulty cases FAILED", failed, len(faulty), 0.85),
        ("Faulty cases UNKNOWN", f"{unknown} of {len(faulty)}", ""),
        _share("Honest cases PROVED", sum(result.level == "PROVED" for result in honest), len(honest), 0.95),
        ("Honest cases FAILED", f"{accused} of {len(honest)}", "None"),
    ]
    met = print_figures(figures, *rows, *times) and not any(MISSED in row[2] for row in rows)
    if others := [result for result in results if not cases[result.kernel].agrees(result)]:
        reasons = [(r.kernel, verdict(r), (r.reason or "").replace(f"{SHIPPED}/floats/", "")) for r in others]
        print(table(("Not as labelled", "Result", "Reason"), reasons))
    return int(bool(passed or accused) or not (met or options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
