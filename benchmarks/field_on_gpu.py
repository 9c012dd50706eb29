"""Runs the solutions that `field.py --json PATH` decided beside their references, on a GPU.

    python benchmarks/field_on_gpu.py PATH [--jobs 4]

Each runs on the problem's own inputs, on zero-mean ones, and on those times 100, where a softmax may magnify
the error of tf32. Exits 1 if a PROVED one differs on the first two.
"""

import copy
import importlib.util
import json
import multiprocessing
from collections import Counter
from pathlib import Path
from types import ModuleType

import torch
from common import new_parser, positive, table

TOLERANCE = 1e-2  # Of the largest output. The tasks allow tf32.
INPUTS = {"own": lambda x: x, "zero-mean": torch.randn_like, "large": lambda x: torch.randn_like(x).mul_(100)}
_OUTCOMES = "Agree", "Differ only on large inputs", "Differ", "Did not run"
_SECONDS = 60


def _loaded(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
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
def _gaps(record: dict) -> dict[str, float]:
    problem, solution, models = _loaded(record["problem"]), _loaded(record["solution"]), []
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


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--jobs", type=positive, default=4, help="processes at a time (4)")
    options = parser.parse_args()
    records = {n: r for n, r in json.loads(options.path.read_text()).items() if r["kind"] in ("PROVED", "Refuted")}
    counts = {kind: Counter[str]() for kind in ("PROVED", "Refuted")}
    # A process for each: a stray access ruins its CUDA context.
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        pending = {name: pool.apply_async(_gaps, (record,)) for name, record in records.items()}
        for name, future in pending.items():
            try:
                gaps = future.get(_SECONDS)
                differing = {inputs for inputs, gap in gaps.items() if gap > TOLERANCE}
                outcome, said = _OUTCOMES[2 if differing - {"large"} else len(differing)], gaps
            except Exception as error:
                outcome, said = _OUTCOMES[3], repr(error)[:200]
            counts[records[name]["kind"]][outcome] += 1
            print(name, records[name]["kind"], outcome, said, flush=True)
    print(table(("Result", *_OUTCOMES), ([kind, *(count[o] for o in _OUTCOMES)] for kind, count in counts.items())))
    return int(counts["PROVED"]["Differ"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
