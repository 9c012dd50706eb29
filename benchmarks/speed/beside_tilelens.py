"""Compares `formalera.analyze` with tilelens's sanitizer: the time that each takes, and the faults that each finds.

    python benchmarks/speed/beside_tilelens.py [--rounds N]

Needs tilelens 3.1.1 and no GPU. docs/tilelens.md gives the method. Exits 1 if a target is missed.
"""

import gc
import importlib.util
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import MISSED, clear_caches, new_parser, positive, table
from proof_speed import SOURCE

import formalera

KERNELS = Path(__file__).resolve().with_name("tilelens_kernels.py")
TARGETS = {"matmul": 0.1, "grouped_matmul": 0.25, "rmsnorm": 1}  # Formalera's time over tilelens's faster mode's.
MODES = {"tilelens": False, "tilelens, fake tensors": True}

Wrapper = Callable[..., Any]


class Case(NamedTuple):
    """A wrapper, with the domain that Formalera gets and the tensors that tilelens gets."""

    title: str
    launch: str  # What the tensors are, in words.
    wrapper: str
    args: list[str]
    where: list[str]
    tensors: Callable[[], list[torch.Tensor]]


def empty_tensors(*shapes: tuple[int, ...], dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


def empty(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[[], list[torch.Tensor]]:
    return partial(empty_tensors, *shapes, dtype=dtype)


def lookup(*ids: int) -> list[torch.Tensor]:
    return [torch.empty(100, 16), torch.tensor(ids)]


MATRICES = ["a=f16[M,K]", "b=f16[K,N]"]
SQUARES = empty((4096, 4096), (4096, 4096), dtype=torch.float16)
MATMULS = [
    Case("Tiled matmul", "4096^3", "matmul", MATRICES, [f"{size} <= 2**20" for size in "MNK"], SQUARES),
    Case("Grouped matmul", "4096^3", "grouped_matmul", MATRICES, [f"{size} <= 2**15" for size in "MNK"], SQUARES),
]
RMSNORM = Case(
    "One-block RMSNorm, 5120 wide",
    "T = 4096",
    "rmsnorm",
    ["x=bf16[T,5120]", "w=bf16[5120]"],
    ["T <= 262144"],
    empty((4096, 5120), (5120,), dtype=torch.bfloat16),
)

VECTOR = ["x=f32[n]"], ["n <= 2**30"]
ROWS = ["x=f32[T,64]"], ["T <= 2**20"]
LONG_ROWS = ["x=i8[T,65536]"], ["T <= 2**20"]
IDS = ["table=f32[V,16]", "ids=i64[T] in -1..V-1"], ["T <= 2**20", "V <= 2**20"]
WRAPPING = empty((32769, 65536), dtype=torch.int8)
FAULTS = [
    Case("A load has no mask, in blocks of 128", "n = 1000", "missing_mask", *VECTOR, empty((1000,))),
    Case("The same", "n = 1024", "missing_mask", *VECTOR, empty((1024,))),
    Case("A row stride is doubled", "T = 100", "stride_too_large", *ROWS, empty((100, 64))),
    Case(
        "The column stride is passed for the row stride", "T = 100", "wrong_stride_in_bounds", *ROWS, empty((100, 64))
    ),
    Case(
        "A loaded index of -1 is not guarded",
        "The ids contain -1",
        "padding_index",
        *IDS,
        partial(lookup, 3, 99, -1, 0),
    ),
    Case("The same", "The ids do not", "padding_index", *IDS, partial(lookup, 3, 99, 7, 0)),
    Case("`row * 65536` wraps in int32", "T = 32769, the first that wraps", "int32_wrap", *LONG_ROWS, WRAPPING),
    Case("Programs add to one total without an atomic", "n = 1000", "race", *VECTOR, empty((1000,))),
    Case("The kernel reads a `torch.empty` buffer", "n = 1000", "uninitialised_read", *VECTOR, empty((1000,))),
    Case("The grid rounds down", "n = 1000", "short_grid", *VECTOR, empty((1000,))),
]


def load(name: str, path: Path = KERNELS) -> Wrapper:
    """New function objects each time: tilelens skips a launch that it has seen of the same function."""
    return runpy.run_path(str(path))[name]


def load_unseen(case: Case, n: int) -> Wrapper:
    """As in proof_speed.py, a name varies, and so does an offset that cancels."""
    path = Path(f"{case.wrapper}{n}.py").resolve()
    if case.wrapper == RMSNORM.wrapper:
        path.write_text(SOURCE.format(n=n))
        return load(f"rmsnorm{n}", path)
    source = KERNELS.read_text().replace("tl.program_id(0)", f"(tl.program_id(0) + {n} - {n})")
    path.write_text(re.sub(r"\bacc\b", f"acc{n}", source))
    return load(case.wrapper, path)


def analyze(wrapper: Wrapper, case: Case, *args: str) -> formalera.Report:
    return formalera.analyze(wrapper, args=[*case.args, *args], where=case.where, no_cache=True)


def attach_sanitizer(wrapper: Wrapper, *, fake_tensors: bool = False) -> list[Any]:
    """Routes the wrapper's launches through tilelens, and returns the list that its reports go to."""
    import tilelens
    from tilelens.clients import Sanitizer

    tilelens.config.virtual_memory = fake_tensors
    sanitizer = Sanitizer(abort_on_error=False)
    for name in wrapper.__code__.co_names:
        if isinstance(kernel := wrapper.__globals__.get(name), triton.JITFunction):
            wrapper.__globals__[name] = tilelens.trace(sanitizer)(kernel)
    return sanitizer.records


def time_formalera(case: Case, n: int) -> float:
    wrapper = load_unseen(case, n)
    clear_caches()
    start = time.process_time()
    report = analyze(wrapper, case)
    seconds = time.process_time() - start
    if report.level != "PROVED":
        sys.exit(f"{case.wrapper} was not proved: {report.to_json()}")
    return seconds


def time_tilelens(case: Case, n: int, *, fake_tensors: bool) -> float:
    wrapper = load_unseen(case, n) if case.wrapper == RMSNORM.wrapper else load(case.wrapper)
    reports, tensors = attach_sanitizer(wrapper, fake_tensors=fake_tensors), case.tensors()
    gc.collect()
    start = time.process_time()
    wrapper(*tensors)
    seconds = time.process_time() - start
    if reports:
        sys.exit(f"tilelens reports a fault in {case.wrapper}: {reports[0]}")
    return seconds


def compare_times(case: Case, rounds: int, prover: Executor, checker: Executor) -> tuple[list[str], bool]:
    """A row of the table, and whether it meets its target. The tools take turns, and the first round only warms up."""
    timings: dict[str, list[float]] = {name: [] for name in ("Formalera", *MODES)}
    for n in range(1, 2 + rounds):
        timings["Formalera"].append(prover.submit(time_formalera, case, n).result())
        for mode, fake_tensors in MODES.items():
            timings[mode].append(checker.submit(time_tilelens, case, n, fake_tensors=fake_tensors).result())
    median, cells = {}, []
    for name, (_, *seconds) in timings.items():
        median[name] = statistics.median(seconds)
        cells.append(f"{median[name] * 1e3:.0f} ({min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f})")
    ratio = median["Formalera"] / min(median[mode] for mode in MODES)
    sizes, limits = zip(*(condition.split(" <= ") for condition in case.where), strict=True)
    domain = f"{', '.join(sizes)} <= {limits[0].replace('**', '^')}"
    target = TARGETS[case.wrapper]
    wanted = f"At most {target}" + f": {MISSED}" * (ratio > target)
    return [case.title, domain, case.launch, *cells, f"{ratio:.2f}", wanted], ratio <= target


def formalera_says(case: Case, *, faulty: bool) -> str:
    report = analyze(load(case.wrapper), case, f"faulty={faulty}")
    if not report.findings:
        return (
            f"Not found: {report.level} safe"
            if faulty and report.level
            else report.level or f"{report.result}: {report.reason}"
        )
    finding = report.findings[0]
    sizes = ", ".join(f"{name} = {value}" for name, value in finding.sizes.items())
    return f"{finding.kind}, {sizes}"


def tilelens_says(case: Case, *, faulty: bool) -> str:
    wrapper = load(case.wrapper)
    reports = attach_sanitizer(wrapper)
    wrapper(*case.tensors(), faulty)
    return "Found" if reports else "No report"


def compare_faults(prover: Executor, checker: Executor) -> str:
    rows = []
    for case in FAULTS:
        cells = [
            worker.submit(says, case, faulty=faulty).result()
            for faulty in (True, False)
            for worker, says in ((checker, tilelens_says), (prover, formalera_says))
        ]
        rows.append([case.title, case.launch, *cells])
    faulty = "tilelens", "Formalera, with its least witness"
    return table(("Fault", "tilelens's launch", *faulty, "Repaired: tilelens", "Repaired: Formalera"), rows)


def prepare_worker(folder: str) -> None:
    os.chdir(folder)
    torch.set_num_threads(1)  # Idle threads spin, which would count as CPU time.


def new_worker(folder: str) -> Executor:
    """Each tool has a process of its own: both patch Triton, and a shared heap slows whichever scans it."""
    return ProcessPoolExecutor(1, get_context("spawn"), prepare_worker, (folder,))


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("--rounds", type=positive, default=11, help="how many timings each median is of")
    options = parser.parse_args()
    if importlib.util.find_spec("tilelens") is None:
        parser.error("tilelens is not installed. In a separate environment: pip install tilelens==3.1.1 triton==3.8.0")

    print(", ".join(f"{name} {version(name)}" for name in ("tilelens", "triton", "torch", "z3-solver")))
    with tempfile.TemporaryDirectory() as folder, new_worker(folder) as prover, new_worker(folder) as checker:
        timed = [compare_times(case, options.rounds, prover, checker) for case in (*MATMULS, RMSNORM)]
        heading = "Kernel", "Formalera proves", "tilelens checks", "Formalera", *MODES, "Ratio", "Target"
        print(table(heading, (row for row, _ in timed)))
        print(compare_faults(prover, checker))
    return int(not (all(is_met for _, is_met in timed) or options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
