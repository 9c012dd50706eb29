"""Has TorchInductor compile each program to Triton, and verifies its code against the program.

python benchmarks/inductor/run.py                 every program
python benchmarks/inductor/run.py '*softmax'      those that match
"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).resolve().parents[1]))

import folds
import maps
from catalogue import PROGRAMS
from common import RESULTS, new_parser, table
from generate import generate, without_a_gpu
from rewrite import rewrite

import formalera

_GROUPS = {"With a reduction or a scan": (folds,), "Without": (maps,), "All": (folds, maps)}
_HEADING = ("Programs", "Count", *RESULTS, "Kernels", "In a PROVED program", "Median seconds")


def write_targets(names: Sequence[str], folder: Path) -> Path:
    """Inductor's module for each program, and a targets file that pairs the two."""
    shutil.copy(Path(__file__).with_name("launcher.py"), folder)
    lines = []
    with without_a_gpu():
        for name in names:
            program = PROGRAMS[name]
            source, where = generate(program)
            (folder / f"compiled_{name}.py").write_text(rewrite(program, source))
            reference = f"{program.function.__code__.co_filename}::{name}"
            keys = {"target": f"compiled_{name}.py::run", "reference": reference, "args": program.args, "where": where}
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items()), ""]
    targets = folder / "targets.toml"
    targets.write_text("\n".join(lines))
    return targets


def _rows(results: Sequence[formalera.Result], folder: Path) -> Iterator[Sequence[object]]:
    def kernels(some: Sequence[formalera.Result]) -> int:
        return sum((folder / f"compiled_{result.kernel}.py").read_text().count("@tuned(") for result in some)

    for title, modules in _GROUPS.items():
        if group := [result for result in results if any(result.kernel in vars(module) for module in modules)]:
            counts = [sum((result.level or result.result) == kind for result in group) for kind in RESULTS]
            proved = kernels([result for result in group if result.level == "PROVED"])
            yield title, len(group), *counts, kernels(group), proved, f"{median(r.seconds for r in group):.1f}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of programs, with wildcards")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each program")
    parser.add_argument("--jobs", type=int, help="how many are verified at once")
    parser.add_argument("--folder", type=Path, default=Path(".formalera/inductor"), help="for the generated code")
    options = parser.parse_args()
    names = [name for name in PROGRAMS if any(fnmatch(name, pattern) for pattern in options.patterns)]
    if not names:
        raise SystemExit(f"no program matches {' '.join(options.patterns)}")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        targets = write_targets(names, options.folder)
        report = formalera.verify(
            targets=targets, timeout=options.timeout, jobs=options.jobs, no_cache=True, bounded=True
        )
    except (OSError, formalera.UsageError) as error:
        raise SystemExit(str(error)) from None
    for result in report.results:
        why = result.reason or "; ".join(finding.message for finding in result.findings)
        print(f"{result.kernel:22} {result.level or result.result:8} {result.seconds:5.1f} s  {why}")
    print(table(_HEADING, _rows(report.results, options.folder)))


if __name__ == "__main__":
    main()
