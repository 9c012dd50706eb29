"""The gate's throughput as workers are added, on distinct RMSNorm rollouts of which a quarter are wrong.

    python benchmarks/gate_speed.py [--seconds 55] [--workers 1 2 4 8]

gate/beside_allclose.py compares it with an `allclose` check.
"""

import itertools
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from common import new_parser, table
from gate.rollouts import SPEC, rollouts

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import formalera

START = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - START:5.1f} s] {text}", flush=True)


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
    options = parser.parse_args()

    def left():
        return START + options.seconds - time.monotonic()

    limits = {"timeout": options.seconds / 4, "unconfined": options.unconfined}
    gates = {n: formalera.Gate(n, **limits) for n in sorted({1, *options.workers})}
    watchdog = threading.Timer(left(), lambda: (say("out of time"), os._exit(1)))
    watchdog.daemon = True
    watchdog.start()
    threads = [threading.Thread(target=attempt, args=(warm_up, gate, n)) for n, gate in gates.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    say(f"warm, on {len(os.sched_getaffinity(0))} cores")
    attempt(scaling, gates, 0.5 * left() / len(gates))
    for gate in gates.values():
        gate.close()


if __name__ == "__main__":
    main()
