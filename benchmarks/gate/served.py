"""Distinct rollouts from many clients through a real `formalera serve`, while its processes are killed at random.

    python benchmarks/gate/served.py [--rollouts 5000] [--clients 16] [--backend ray]

Each client is a `formalera gate --url` of its own. Together they send more than the queue holds. Halfway, the server
itself is killed, and another is started on its port. Each answer must be the one that an undisturbed gate gives.
"""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

sys.path += [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import soak
import urllib3
from common import new_parser, positive, table
from prometheus_client.parser import text_string_to_metric_families

import formalera
from formalera.gate.client.outcome import as_json

COMMAND = [sys.executable, "-m", "formalera"]
WORKERS, REQUESTS = 2, 4  # The server's, and each client's at a time.


class Server:
    """A real one, on a free port of loopback, with a token."""

    def __init__(self, *options):
        self.options, self.token, self.port = options, secrets.token_hex(16), 0
        self.environment = os.environ | {"FORMALERA_TOKEN": self.token}
        self.start()

    def start(self):
        command = [*COMMAND, "serve", "--port", str(self.port), *self.options]
        self.process, said = subprocess.Popen(command, env=self.environment, stderr=subprocess.PIPE, text=True), ""
        while not (found := re.search(r"serving on (\S+:(\d+))\n", said)):
            if not (line := self.process.stderr.readline()):
                raise SystemExit(f"the server did not start: {said}")
            said += line
        self.url, self.port, self.log = found[1], int(found[2]), []
        self.reader = threading.Thread(target=self.log.extend, args=(self.process.stderr,), daemon=True)
        self.reader.start()

    def metrics(self):
        """By name, with any labels' values after it."""
        text = urllib3.request("GET", f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.token}"}).data
        samples = (sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples)
        return Counter({" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples})

    def close(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.process.wait()
        self.reader.join()
        self.process.stderr.close()


def essence(answer):
    """All of it but its time and its number."""
    return re.sub(r"\b(at|run)_\d+", r"\1", json.dumps({**answer, "id": None, "seconds": None}, sort_keys=True))


class ClientsWatcher(soak.Watcher):
    """Of `clients`, the k-th sends every rollout whose number leaves k."""

    def __init__(self, total, clients, kill_every, unconfined):
        with formalera.Gate(1, timeout=600, unconfined=unconfined) as calm:
            outcomes = calm.check_many(soak.rollout(number)[0] for number in range(3))
        super().__init__(total, kill_every, None)
        self.expected, self.due = [essence(as_json(outcome)) for outcome in outcomes], [*range(clients)]
        self.lock, self.client, self.metrics = threading.Lock(), 0, Counter()

    def read(self, client, lines):
        for line in lines:
            with self.lock:
                self.client = client
                self.write(line)

    def is_right(self, answer, _):
        number = self.due[self.client]
        self.due[self.client] += len(self.due)
        return super().is_right(answer, number) and essence(answer) == self.expected[number % 3]


def served(total, clients, backend="local", kill_every=20, unconfined=False):
    watcher = ClientsWatcher(total, clients, kill_every, unconfined)
    options = ["--jobs", WORKERS, "--queue", clients * REQUESTS // 2, "--timeout", 600, "--backend", backend]
    with (
        closing(Server(*map(str, options), "--no-cache", *["--unconfined"] * unconfined)) as server,
        ThreadPoolExecutor(clients) as threads,
    ):

        def replace_server():
            watcher.metrics += server.metrics()
            server.close(signal.SIGKILL if backend == "local" else signal.SIGTERM)  # Ray's processes would be left.
            server.start()

        def client(number):
            command = [*COMMAND, "gate", "-", "--url", server.url, "--jobs", str(REQUESTS)]
            with tempfile.TemporaryFile() as file:
                file.writelines(json.dumps(soak.rollout(n)[0]).encode() + b"\n" for n in range(number, total, clients))
                file.seek(0)
                pipes = {"stdin": file, "stdout": subprocess.PIPE, "text": True}
                with subprocess.Popen(command, env=server.environment, **pipes) as process:
                    watcher.read(number, process.stdout)

        watcher.lose_node = replace_server
        [*threads.map(client, range(clients))]
        watcher.metrics += server.metrics()
    return watcher


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--rollouts", type=positive, default=5000)
    parser.add_argument("--clients", type=positive, default=16)
    parser.add_argument("--backend", choices=["local", "ray"], default="local")
    parser.add_argument("--unconfined", action="store_true", help="go on without seccomp or Landlock")
    options, start = parser.parse_args(), time.monotonic()
    watcher = served(options.rollouts, options.clients, options.backend, unconfined=options.unconfined)
    lost = options.rollouts - watcher.results.total()
    print(f"{watcher.results.total()} answers in {time.monotonic() - start:.0f} s: {dict(watcher.results)}")
    rows = {
        "Rollouts": f"{options.rollouts:,}, from {options.clients} clients",
        "Killed": f"{watcher.kills} processes, and the server halfway",
        "Tries lost with a process": f"{watcher.metrics['formalera_retries_total']:,.0f}",
        "Requests told to come back": f"{watcher.metrics['formalera_refusals_total 503']:,.0f}",
        "Answers lost": lost,
        "Answers changed or out of order": len(watcher.mistakes),
    }
    print(*watcher.mistakes[:3], table(("Backend", options.backend.title()), rows.items()), sep="\n")
    raise SystemExit(bool(watcher.mistakes or lost))


if __name__ == "__main__":
    main()
