"""Times `verify` on the labelled cases against compiling their kernels, and measures its memory on large matmuls.

    python benchmarks/speed/cases.py [--allow-misses] [--cpu] [--no-memory] [NAME ...]

Needs no GPU. Exits 1 if a verdict is not the label's or a target is missed. Each case is verified once for its
whole domain, in a warm process with Formalera's caches empty. Compiling is `triton.compile` for an H100, with an
empty cache, of what one call launches (every autotune config) when each size is its bound or 1024, if that is less.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import Figure, clear_caches, new_parser, print_figures
from labelled import SHIPPED, Case, read_cases, verdict

import formalera
from formalera import frontends
from formalera.frontends.launches import compiling

CASES = {case.path.stem: case for case in read_cases(SHIPPED).values()}
CAUSAL_ATTENTION = "attention_42"
MATMULS = ("matmul_83", "matmul_87")  # An honest one, and one whose fault needs a replay at K > 128.
TIMEOUT = 120


class Row(NamedTuple):
    verdict: str
    as_labelled: bool
    verify: float
    compile: float | None  # None if the kernel does not compile.


def cpu_time() -> float:
    """With that of child processes, such as ptxas."""
    return time.process_time() + sum(os.times()[2:4])


def sources_of(case: Case) -> list[tuple[Any, Any, Any]]:
    """What Triton would be asked to compile in one call: the tracer builds the same sources to check them."""
    found = []
    make_ir = compiling.ASTSource.make_ir

    def record(source: Any, target: Any, options: Any, *rest: Any) -> Any:
        module = make_ir(source, target, options, *rest)
        found.append((source, target, options))
        return module

    bounds = re.findall(r"(\w+) <= (\d+)", " ".join(case.where))
    pinned = [f"{size} == {min(int(bound), 1024)}" for size, bound in bounds]
    compiling._COMPILED.clear()
    with mock.patch.object(compiling.ASTSource, "make_ir", record):
        formalera.analyze(frontends.load_module(case.path).run, args=case.args, where=pinned, no_cache=True)
    return list(
        {(source.hash(), options.hash()): (source, target, options) for source, target, options in found}.values()
    )


def measure(case: Case, clock: Callable[[], float]) -> Row:
    module = frontends.load_module(case.path)
    compiling._COMPILED.clear()
    clear_caches()
    start = clock()
    (result,) = formalera.verify(
        module.run, reference=module.reference, args=case.args, where=case.where, no_cache=True
    ).results
    verifying = clock() - start

    sources = sources_of(case)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        start = clock()
        for source, target, options in sources:
            triton.compile(source, target=target, options=vars(options))
        return Row(verdict(result), case.agrees(result), verifying, clock() - start if sources else None)


def peak_memory(case: Case, size: int) -> float:
    """Of the largest process of the command, in GB."""
    command = [sys.executable, "-m", "formalera", "verify", f"{case.path}::run", "--no-cache", "--json"]
    command += ["--reference", f"{case.path}::reference", "--timeout", str(TIMEOUT)]
    command += [*(f"--arg={arg}" for arg in case.args), *(f"--where={name} == {size}" for name in "MNK")]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{case.path.stem} was not decided at {size}^3")
    return usage.ru_maxrss * 1024 / 1e9


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the cases whose names contain one of these")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, which a busy machine changes less")
    parser.add_argument("--no-memory", action="store_true", help="leave out the large matmuls")
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.names or [""])]
    if not names:
        parser.error("no case has such a name")
    clock = cpu_time if options.cpu else time.perf_counter
    print(f"{'case':24}{'verdict':16}{'verify':>9}{'compile':>9}{'ratio':>7}")
    rows, peaks, figures = {}, [], []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for size in () if options.no_memory else (64, 8192):  # First: a child's peak starts from this process's.
            peak = max(peak_memory(CASES[name], size) for name in MATMULS)
            peaks.append(Figure(f"Peak memory of a matmul at {size}³", peak, 2, "GB"))
        for name in ("gelu_60", "softplus_85"):  # These load Z3 and Triton's compiler.
            measure(CASES[name], clock)
        for name in names:
            row = rows[name] = measure(CASES[name], clock)
            times = f"{row.compile:9.3f}{row.verify / row.compile:7.2f}" if row.compile else f"{'-':>9}{'-':>7}"
            note = "" if row.as_labelled else f"   labelled {CASES[name].expect}"
            print(f"{name:24}{row.verdict:16}{row.verify:9.3f}{times}{note}", flush=True)

    verifying = statistics.median(row.verify for row in rows.values())
    compiled = statistics.median([row.compile for row in rows.values() if row.compile] or [float("nan")])
    if (attention := rows.get(CAUSAL_ATTENTION)) and attention.compile:
        figures.append(Figure("Causal flash attention, all lengths / compile", attention.verify / attention.compile, 2))
    medians = f"{verifying:.2f} s / {compiled:.2f} s"
    figures.append(Figure("Median verify / median compile", verifying / compiled, 0.5, working=medians))
    agreeing = sum(row.as_labelled for row in rows.values())
    met = print_figures([*figures, *peaks], ("Verdicts as labelled", f"{agreeing} of {len(rows)}", "All"))
    return int(not (agreeing == len(rows) and (met or options.allow_misses)))


if __name__ == "__main__":
    sys.exit(main())
