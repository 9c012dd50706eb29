"""The gate beside an allclose check on the same distinct rollouts, and its throughput as workers are added.

    python benchmarks/gate_speed.py [--seconds 55] [--workers 1 2 4 8]

The allclose check needs a GPU. It is as cheap as one can be: one warm process with no containment imports a rollout,
compiles it, runs it once on 32 rows and compares. A quarter of the rollouts are wrong. Nothing else runs meanwhile.
"""

import argparse
import itertools
import json
import os
import runpy
import select
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from common import new_parser, table
from gate.rollouts import SPEC, rollouts

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import formalera

START = time.monotonic()
ROLLOUTS = 24


def say(text):
    print(f"[{time.monotonic() - START:5.1f} s] {text}", flush=True)


def serve_allclose():
    """Answers each path on standard input with the seconds that checking it took."""
    import torch

    if not torch.cuda.is_available():
        return
    x, w = torch.randn(32, 5120, device="cuda").bfloat16(), (0.1 * torch.randn(5120, device="cuda")).bfloat16()
    x = torch.cat([x, torch.zeros_like(x)])[:32]  # Some rollouts read past the end.
    for line in sys.stdin:
        start = time.perf_counter()
        actual = runpy.run_path(line.strip())["rmsnorm"](x, w)
        expected = torch.nn.functional.rms_norm(x.float(), (5120,), 1 + w.float(), 1e-6)
        close = torch.allclose(actual.float(), expected, atol=2e-2, rtol=2e-2)
        print(json.dumps([time.perf_counter() - start, close]), flush=True)


class Allclose:
    def __init__(self, folder):
        self._folder, self._serials = Path(folder), itertools.count()
        environment = {**os.environ, "TRITON_CACHE_DIR": str(self._folder / "cache")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes)

    def check(self, source, patience):
        """(seconds, whether it passed), or None without a GPU."""
        file = self._folder / f"rollout_{next(self._serials)}.py"
        file.write_text(source)
        try:
            print(file, file=self.process.stdin, flush=True)
            ready, _, _ = select.select([self.process.stdout], [], [], patience)
            return json.loads(self.process.stdout.readline()) if ready else None
        except (OSError, ValueError):
            return None


def timed(gate, source, **task):
    start = time.perf_counter()
    outcome = gate.check(source, spec=SPEC, **task)
    return time.perf_counter() - start, outcome


def summary(name, rows):
    """Of (seconds, passed, right)."""
    groups = {"all": rows, "right": [r for r in rows if r[2]], "wrong": [r for r in rows if not r[2]]}
    medians = [f"{label} {statistics.median(r[0] for r in part):.3f}" for label, part in groups.items() if part]
    passes = [f"{sum(r[1] for r in groups[label])} of {len(groups[label])} {label}" for label in ("right", "wrong")]
    mean = statistics.mean(r[0] for r in rows)
    say(f"{name}: median seconds: {', '.join(medians)}; mean {mean:.3f}; rewards {' and '.join(passes)}")
    return statistics.median(r[0] for r in rows)


def side_by_side(gate, allclose, seconds):
    ours, theirs, end = [], [], time.monotonic() + seconds
    for source, right in itertools.islice(rollouts(1), ROLLOUTS):
        if time.monotonic() > end:
            break
        took, outcome = timed(gate, source)
        ours.append((took, outcome.passed, right))
        if outcome.result != ("PASSED" if right else "FAILED"):
            say(f"unexpected: {outcome.feedback}")
        if allclose and (answer := allclose.check(source, 5)):
            theirs.append((*answer, right))
    median = summary("one gate worker", ours)
    if theirs:
        say(f"ratio of medians, gate / allclose: {median / summary('allclose', theirs):.3f}")


def throughput(gate, workers, seconds):
    """Every worker is kept busy, on the same series of rollouts as with any other number of workers."""
    series, lock, spans = rollouts(2), threading.Lock(), []
    end = time.monotonic() + seconds

    def feed():
        while (start := time.monotonic()) < end:
            with lock:
                source, right = next(series)
            outcome = gate.check(source, spec=SPEC)
            spans.append((start, time.monotonic(), outcome.passed == right))

    threads = [threading.Thread(target=feed) for _ in range(workers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    # A check that straddles the end counts in part.
    done = sum((min(stop, end) - start) / (stop - start) for start, stop, _ in spans)
    return done / seconds, sum(not agrees for _, _, agrees in spans)


def scaling(gates, seconds):
    """Prints a table, unless a rollout was misjudged: a wrong answer may be a quick one."""
    base, rows = None, []
    for workers, gate in gates.items():
        rate, wrong = throughput(gate, workers, seconds)
        base = base or rate / workers
        say(f"{workers} workers: {rate:.1f} rollouts a second, {rate / base:.2f} times one worker; {wrong} misjudged")
        rows += [] if wrong else [(workers, f"{rate:.0f}")]
    if len(rows) == len(gates):
        print(table(("Workers", "Rollouts a second"), rows), flush=True)


def speed_term(gate):
    source, _ = next(rollouts(3))
    _, outcome = timed(gate, source, time_at={"T": 4096})
    say(f"speed term at T = 4096: {outcome.gpu_seconds} s on the GPU; {outcome.feedback}")


def warm_up(gate, workers):
    outcomes = gate.check_many([source for source, _ in itertools.islice(rollouts(0), 4 * workers)], spec=SPEC)
    for outcome in [outcome for outcome in outcomes if outcome.result in ("ERROR", "UNKNOWN")][:1]:
        say(f"while warming up: {outcome.feedback}")


def attempt(step, *args):
    try:
        step(*args)
    except Exception:
        traceback.print_exc()


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=55.0, help="for the whole run")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--unconfined", action="store_true", help="go on without seccomp or Landlock")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve_allclose()

    def left():
        return START + options.seconds - time.monotonic()

    limits = {"timeout": options.seconds / 4, "unconfined": options.unconfined}
    gates = {n: formalera.Gate(n, **limits) for n in sorted({1, *options.workers})}
    with tempfile.TemporaryDirectory() as folder:
        allclose = Allclose(folder)
        watchdog = threading.Timer(left(), lambda: (say("out of time"), allclose.process.kill(), os._exit(1)))
        watchdog.daemon = True
        watchdog.start()
        threads = [threading.Thread(target=attempt, args=(warm_up, gate, n)) for n, gate in gates.items()]
        for thread in threads:
            thread.start()
        has_gpu = all(allclose.check(source, left() / 2) for source, _ in itertools.islice(rollouts(0), 2))
        for thread in threads:
            thread.join()
        say(f"warm, on {len(os.sched_getaffinity(0))} cores" + ("" if has_gpu else "; no GPU, so no allclose check"))
        attempt(side_by_side, gates[1], allclose if has_gpu else None, 0.42 * left())
        allclose.process.kill()
        attempt(scaling, gates, 0.5 * left() / len(gates))
        if has_gpu:
            attempt(speed_term, gates[1])
        for gate in gates.values():
            gate.close()


if __name__ == "__main__":
    main()
