"""The check that the gate replaces, as cheap as one can be: a warm process with no containment, on a GPU."""

import json
import os
import runpy
import select
import subprocess
import sys
import time

_PATIENCE = 60.0  # Seconds.


def _argument(torch, given):
    """A tensor comes as a dict. It lies well inside its storage, so that a small stray access does not end the run."""
    if not isinstance(given, dict):
        return given
    dtype, (least, greatest), margin = getattr(torch, given["dtype"]), given["range"], 1 << 16
    count = 2 * margin + sum(size * stride for size, stride in zip(given["shape"], given["strides"], strict=True))
    if dtype.is_floating_point:
        values = torch.randn(count, device="cuda").clamp(least, greatest)
    else:
        values = torch.randint(int(least), int(greatest) + 1, (count,), device="cuda")
    return values.to(dtype).as_strided(given["shape"], given["strides"], margin)


def _check(torch, path, arguments):
    """Drawing the inputs is not timed."""
    given = [_argument(torch, argument) for argument in arguments]
    torch.cuda.synchronize()
    start, error = time.perf_counter(), None
    try:
        module = runpy.run_path(path)
        sides = [module[name](*given) for name in ("reference", "run")]
        pairs = zip(*(side if isinstance(side, tuple | list) else [side] for side in sides), strict=True)
        close = all(torch.allclose(actual.float(), wanted.float(), atol=1e-2, rtol=1e-2) for wanted, actual in pairs)
    except Exception as raised:
        close, error = False, repr(raised)[:200]
    return {"seconds": time.perf_counter() - start, "close": close, "error": error}


def _serve():
    import torch

    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin if torch.cuda.is_available() else ():
        print(json.dumps(_check(torch, *json.loads(line))), file=answers, flush=True)


class Allclose:
    """Triton compiles every kernel anew, and keeps only the launchers that it builds with the C compiler."""

    def __init__(self, cache):
        environment = {**os.environ, "TRITON_CACHE_DIR": str(cache), "TRITON_ALWAYS_COMPILE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(
            [sys.executable, __file__], env={**environment, "OMP_NUM_THREADS": "1"}, **pipes
        )

    def check(self, path, arguments):
        """Loads the file, and compares its `run` with its `reference`. None without a GPU, or once that has faulted."""
        try:
            print(json.dumps([str(path), arguments]), file=self._process.stdin, flush=True)
            ready, _, _ = select.select([self._process.stdout], [], [], _PATIENCE)
            return json.loads(self._process.stdout.readline()) if ready else None
        except (OSError, ValueError):
            return None

    def close(self):
        self._process.kill()
        self._process.wait()


if __name__ == "__main__":
    _serve()
