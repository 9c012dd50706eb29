"""Tests on a GPU the verdicts that `field.py --json PATH` gave. It needs only that file, torch and Triton.

    python benchmarks/field_on_gpu.py PATH [--jobs 4] [--only passes | refutations]

Each pass runs beside its reference on the problem's own inputs, on zero-mean ones, and on those times 100, where a
softmax may magnify the error of tf32. Each refutation runs its own witness, with compiled kernels. A stray access or a
race may leave no trace there, so it is then tried in Triton's interpreter, as all are where there is no GPU.

Exits 1 if a pass differs on the first two kinds of input, or if a witness runs and shows no fault.
"""

import copy
import importlib.util
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from common import new_parser, positive, table

TOLERANCE = 1e-2  # Of the largest output. The tasks allow tf32.
INPUTS = {"own": lambda x: x, "zero-mean": torch.randn_like, "large": lambda x: torch.randn_like(x).mul_(100)}
_OUTCOMES = "Agree", "Differ only on large inputs", "Differ", "Did not run"
_CONFIRMED = {"on the GPU:": "Confirmed on the GPU", "in Triton's interpreter:": "Confirmed in the interpreter"}
_WITNESSES = (*_CONFIRMED.values(), "Not reproduced", "Cannot tell")


@contextmanager
def _unpacked(record: dict) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**record["sources"], "repro": record.get("repro") or ""}.items():
            Path(folder, f"{name}.py").write_text(text)
        yield Path(folder)


def _loaded(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _gap(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Nothing is asked where the reference is not finite."""
    if ours.shape != theirs.shape:
        return float("inf")
    known = theirs.isfinite()
    gap = (ours.float() - theirs).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(~known, 0).max()
    return float(gap / theirs.abs().masked_fill_(~known, 0).max().clamp(min=1e-30))


def _copy_weights(reference: torch.nn.Module, model: torch.nn.Module) -> None:
    """By name, else in the order of creation, as `copy_weights` promises."""
    for kind in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        theirs, ours = dict(kind(reference)), dict(kind(model))
        free = [tensor for name, tensor in theirs.items() if name not in ours]
        for name, own in ours.items():
            if name not in theirs and (fits := [t for t in free if t.squeeze().shape == own.squeeze().shape]):
                theirs[name], free = fits[0], [t for t in free if t is not fits[0]]
            if name in theirs and theirs[name].squeeze().shape == own.squeeze().shape:
                own.copy_(theirs[name].reshape(own.shape))


@torch.no_grad()
def _gaps_in(folder: Path) -> dict[str, float]:
    problem, solution, models = _loaded(folder / "problem.py"), _loaded(folder / "solution.py"), []
    for build in (problem.Model, solution.ModelNew):
        torch.manual_seed(0)
        models.append(build(*problem.get_init_inputs()).cuda().eval())
    reference, model = models
    _copy_weights(reference, model)
    gaps = {}
    for name, drawn in INPUTS.items():
        with torch.device("cuda"):
            inputs = [drawn(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in problem.get_inputs()]
        wanted = reference(*copy.deepcopy(inputs))
        gaps[name] = _gap(model(*inputs), wanted)
    return gaps


def _gaps(record: dict) -> dict[str, float]:
    with _unpacked(record) as folder:
        return _gaps_in(folder)


def _passes(records: dict[str, dict], jobs: int, seconds: float) -> Iterator[tuple[str, object]]:
    """A process for each: a stray access ruins its CUDA context."""
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        for future in [pool.apply_async(_gaps, (record,)) for record in records.values()]:
            try:
                gaps = future.get(seconds)
                differing = {inputs for inputs, gap in gaps.items() if gap > TOLERANCE}
                yield _OUTCOMES[2 if differing - {"large"} else len(differing)], gaps
            except Exception as error:
                yield _OUTCOMES[3], repr(error)[:200]


def _run(folder: Path, options: list[str], seconds: float) -> tuple[str, str]:
    """Python's own status for a crash is 1 too, so the script's last words decide."""
    try:
        command = [sys.executable, "repro.py", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        return _WITNESSES[3], "timed out"
    lines, error = done.stdout.splitlines(), done.stderr.strip().rpartition("\n")[2]
    said = next((line for line in reversed(lines) if line.startswith(("reproduced:", "not reproduced:"))), None)
    if said is None:
        return _WITNESSES[3], " ".join([*lines[-1:], error])[:300]
    where = next(outcome for line, outcome in _CONFIRMED.items() if line in lines)
    return where if said.startswith("reproduced:") else _WITNESSES[2], said[:300]


def _witness(record: dict, seconds: float) -> tuple[str, str]:
    if not record["repro"]:
        return _WITNESSES[3], "no script can hold its witness"
    with _unpacked(record) as folder:
        compiled = _run(folder, ["--gpu"], seconds)
        may_hide = record["feedback"].startswith(("FAILED UNSAFE", "FAILED RACE")) or "needs a GPU" in compiled[1]
        return _run(folder, [], seconds) if may_hide and compiled[0] != _WITNESSES[0] else compiled


def _refutations(records: dict[str, dict], jobs: int, seconds: float) -> Iterator[tuple[str, object]]:
    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(partial(_witness, seconds=seconds), records.values())


_PARTS = {"passes": ("PROVED", _passes, _OUTCOMES), "refutations": ("Refuted", _refutations, _WITNESSES)}


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser(__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--jobs", type=positive, default=4, help="processes at a time (4)")
    parser.add_argument("--timeout", type=positive, default=90, help="seconds for each run (90)")
    parser.add_argument("--only", choices=_PARTS)
    options = parser.parse_args(arguments)
    records, counts, tables = json.loads(options.path.read_text()), Counter[str](), []
    for kind, tried, outcomes in (part for name, part in _PARTS.items() if options.only in (None, name)):
        chosen = {name: record for name, record in records.items() if record["kind"] == kind}
        for name, (outcome, said) in zip(chosen, tried(chosen, options.jobs, options.timeout), strict=True):
            counts[outcome] += 1
            print(name, kind, outcome, said, sep="  ", flush=True)
        tables.append(table((kind, *outcomes), [[len(chosen), *(counts[outcome] for outcome in outcomes)]]))
    print(*tables, sep="\n")
    return int(counts["Differ"] + counts["Not reproduced"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
