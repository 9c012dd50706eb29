"""The gate beside compile, run and `allclose`, on the labelled cases of tests/cases and those in floats.

    python benchmarks/gate/beside_allclose.py [--jobs 8] [--json PATH] [--allow-misses] [NAME ...]

A case's file is both the rollout and the task's reference, unedited. The gate checks it for every size in its label,
and then, on new workers, at the one size at which `allclose` runs. Without a GPU only the gate is timed.
Exits 1 if a verdict is not the label's or a target is missed.

The three runs take turns, each with `--jobs` warm processes, and no verdict or compiled kernel is reused.
A later rollout of a task: the gate's worker has been sent an empty answer to the task, and `allclose` has run the file
once, which loads torch's kernels and builds Triton's launcher. The first rollout: the gate's time includes that of the
empty answer, and `allclose`'s is that first run.
"""

import json
import math
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import Figure, new_parser, positive, print_figures, table
from gate.allclose import Allclose
from gate.memory import peak_bytes
from labelled import SHIPPED, read_cases, verdict

import formalera
from formalera.domains.terms import TRUE, TermOp, const, substitute
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.signature import Scalar
from formalera.targets.shapes import parse_signature

CASES = {c.path.stem: c for c in (read_cases(SHIPPED) | read_cases(SHIPPED / "floats", "labels.toml")).values()}
WARM_UP = Path(__file__).with_name("warm_up.py"), ("x=f32[N]",), ("N <= 4096",)
LONGEST, MOST_ELEMENTS = 1024, 1 << 20  # Of a dimension and of an input, at the fixed size.
TORCH_NAMES = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f16": "float16", "f32": "float32", "f64": "float64"}
TORCH_NAMES |= {"i32": "int32", "i64": "int64"}
START = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - START:5.1f} s] {text}", file=sys.stderr, flush=True)


def fixed_sizes(signature):
    """The sizes take turns to double, for as long as the domain and the limits allow."""
    named = [size for size in signature.sizes if not size.data.endswith(".stride")]

    def whole(sizes):
        rows = {t.pitch: evaluate(t.sizes[-1], sizes) + 16 for t in signature.tensors if t.layout == "strided"}
        return sizes | rows

    def fits(sizes):
        counts = (math.prod(evaluate(size, sizes) for size in tensor.sizes) for tensor in signature.tensors)
        inside = substitute(signature.domain, {size: const(n) for size, n in whole(sizes).items()}) is TRUE
        return inside and max(counts) <= MOST_ELEMENTS

    sizes = next(filter(fits, (dict.fromkeys(named, n) for n in (16, 8))), dict.fromkeys(named, 1))
    for size in named * 10:
        if sizes[size] < LONGEST and fits(doubled := sizes | {size: 2 * sizes[size]}):
            sizes = doubled
    return whole(sizes)


def arguments_of(signature):
    sizes = fixed_sizes(signature)

    def number(term):
        return float(evaluate(term, sizes)) if term.op is not TermOp.INFINITY else -1e4

    def argument(given):
        if isinstance(given, Scalar):
            return given.value
        ends = [number(given.contents.least), number(given.contents.greatest)] if given.contents else [-1e4, 1e4]
        shape, strides = ([int(number(term)) for term in terms] for terms in (given.sizes, given.strides))
        return {"dtype": TORCH_NAMES[given.dtype.name], "shape": shape, "strides": strides, "range": ends}

    return [*map(argument, signature.parameters)]


def task_of(case, fixed):
    sizes = fixed_sizes(parse_signature(case.args, case.where)) if fixed else {}
    pinned = [f"{size.data} == {n}" for size, n in sizes.items() if size.data.isidentifier()]
    task = {"reference": case.path.read_text(), "entry": "run", "args": case.args, "where": (*case.where, *pinned)}
    return task | {"allow_torch": "matmul"} | case.options  # As in `verify`, a case may leave a product to torch.


def through_gate(gate, name, task):
    clock = time.perf_counter
    marks = [clock()]
    gate.check("", **task)
    marks.append(clock())
    outcome = gate.check(task["reference"], **task)
    marks.append(clock())
    found = {"later": marks[2] - marks[1], "first": marks[2] - marks[0], "verdict": verdict(outcome)}
    return found | {"as_labelled": CASES[name].agrees(outcome), "feedback": outcome.feedback, "where": task["where"]}


class Checker:
    """An `Allclose` that is started again after a kernel has faulted."""

    def __init__(self, cache):
        self._cache = cache
        self._start()

    def _start(self):
        self._process = Allclose(self._cache)
        self.has_gpu = bool(self._process.check(WARM_UP[0], WARM_ARGUMENTS))

    def times(self, name, arguments):
        first, later = (self._process.check(CASES[name].path, arguments) for _ in range(2))
        if not later:
            self.close()
            self._start()
        return first and {**(later or first), "first": first["seconds"], "later": (later or first)["seconds"]}

    def close(self):
        self._process.close()


WARM_ARGUMENTS = arguments_of(parse_signature(*WARM_UP[1:]))


def warm_gate(options):
    gate, source = formalera.Gate(1, timeout=options.timeout, unconfined=options.unconfined), WARM_UP[0].read_text()
    outcome = gate.check(source, reference=source, entry="run", args=WARM_UP[1], where=WARM_UP[2])
    if not outcome.passed:
        say(f"while warming up: {outcome.feedback}")
    return gate


def in_lanes(lanes, measure, inputs):
    """Each lane takes the next case as soon as it is free."""
    waiting, found = deque(inputs.items()), {}

    def work(lane):
        while True:
            try:
                name, given = waiting.popleft()
            except IndexError:
                return
            found[name] = measure(lane, name, given)

    with ThreadPoolExecutor(len(lanes)) as threads:
        list(threads.map(work, lanes))
    return {name: found[name] for name in sorted(found) if found[name]}


def measured(names, options):
    raw, peaks, done = {}, [0], threading.Event()

    def watch():
        while not done.wait(0.5):
            peaks.append(peak_bytes())

    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        starts = [partial(warm_gate, options)] * 2 + [partial(Checker, cache)]
        with ThreadPoolExecutor(3 * options.jobs) as threads:
            starting = [[threads.submit(start) for _ in range(options.jobs)] for start in starts]
        *gates, checkers = ([stack.enter_context(closing(lane.result())) for lane in lanes] for lanes in starting)
        stack.callback(done.set)
        threading.Thread(target=watch, daemon=True).start()
        say("warm")
        for key, lanes in zip(("every size", "fixed size"), gates, strict=True):
            tasks = {name: task_of(CASES[name], key == "fixed size") for name in names}
            raw[key] = in_lanes(lanes, through_gate, tasks)
            peaks.append(peak_bytes())
            say(f"the gate, {key}: done")
            yield raw | {"peak bytes": max(peaks)}
        if all(checker.has_gpu for checker in checkers):
            inputs = {name: arguments_of(parse_signature(CASES[name].args, CASES[name].where)) for name in names}
            yield raw | {"peak bytes": max(peaks), "allclose": in_lanes(checkers, Checker.times, inputs)}
            say("allclose: done")


def spread(seconds):
    ordered = sorted(seconds)
    return statistics.median(ordered), ordered[math.ceil(0.9 * len(ordered)) - 1], sum(ordered)


def report(raw):
    """Returns whether every verdict is as labelled, and whether every target is met."""
    checks = [key for key in ("every size", "fixed size", "allclose") if key in raw]
    names = raw.get("allclose") or raw["every size"]
    spreads = {(key, at): spread(raw[key][n][at] for n in names) for at in ("later", "first") for key in checks}
    rows = ([key, at, *(f"{value:.3f}" for value in values)] for (key, at), values in spreads.items())
    print(table(("Check", "Rollout of its task", "Median seconds", "p90", "Total"), rows))
    # A fault need not show at the fixed size.
    wrong = [("every size", name, row) for name, row in raw["every size"].items() if not row["as_labelled"]]
    for name, row in raw["fixed size"].items():
        if not row["as_labelled"] and (CASES[name].expect == "PASSED" or row["verdict"] == "ERROR"):
            wrong.append(("fixed size", name, row))
    figures = []
    for at in ("later", "first") if "allclose" in raw else ():
        targets = [("every size", "median", 1 / 3), ("every size", "total", 1), ("fixed size", "median", 0.15)]
        for key, what, limit in targets:
            ours, theirs = (spreads[side, at][0 if what == "median" else 2] for side in (key, "allclose"))
            measure = f"Gate / `allclose`, {key}, {at} rollout: {what}"
            figures.append(Figure(measure, ours / theirs, limit, working=f"{ours:.3f} s / {theirs:.3f} s"))
    figures.append(Figure("Peak memory of a worker", raw["peak bytes"] / 1e9, 1, "GB"))
    undecided = sum(row["verdict"] == "UNKNOWN" for row in raw["fixed size"].values())
    counts = ("Cases timed", len(names), ""), ("UNKNOWN at the fixed size", undecided, "")
    met = print_figures(figures, *counts, ("Verdicts not as labelled", len(wrong), "0"))
    for key, name, row in wrong:
        say(f"{name}, {key}, labelled {CASES[name].expect}: {row['feedback']}")
    return not wrong, met


def main():
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the cases whose names contain one of these")
    parser.add_argument("--jobs", type=positive, default=max(1, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--json", type=Path, metavar="PATH", help="write every time and verdict there")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds for each rollout")
    parser.add_argument("--unconfined", action="store_true", help="go on without seccomp or Landlock")
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.names or [""])]
    if not names:
        parser.error("no case has such a name")
    random.Random(0).shuffle(names)
    for raw in measured(names, options):
        if options.json:
            options.json.write_text(json.dumps(raw, indent=1))
    as_labelled, met = report(raw)
    return int(not (as_labelled and (met or options.allow_misses)))


if __name__ == "__main__":
    sys.exit(main())
