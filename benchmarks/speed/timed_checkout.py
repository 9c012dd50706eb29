"""Verifies cases with whichever Formalera is on the path, for `release.py`. Each is a line of JSON, in and out.

It uses only what every release has, and is started with the checkout first on PYTHONPATH.
"""

import functools
import gc
import json
import os
import resource
import sys
from pathlib import Path

import formalera
from formalera import frontends


def cpu_time() -> float:
    """With that of child processes, such as ptxas."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def forget() -> None:
    """No case gains from an earlier one. What is loaded stays loaded."""
    cache_type = type(functools.cache(len))
    for value in gc.get_objects():
        is_ours = type(value) is cache_type and (value.__module__ or "").partition(".")[0] == "formalera"
        if is_ours and value.__name__ not in ("warm_up", "verifier_digest"):
            value.cache_clear()
    for name, module in sys.modules.items():
        if name.startswith("formalera."):
            vars(module).get("_COMPILED", set()).clear()
    gc.collect()


def measured(path: str, args: list[str], where: list[str]) -> dict[str, object]:
    module = frontends.load_module(Path(path))
    forget()
    start = cpu_time()
    (result,) = formalera.verify(module.run, reference=module.reference, args=args, where=where, no_cache=True).results
    kinds = sorted({finding.kind for finding in result.findings})
    return {"seconds": cpu_time() - start, "verdict": result.level or " ".join(kinds) or result.result}


if __name__ == "__main__":
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        print(json.dumps(formalera.__file__), file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(measured(**json.loads(line))), file=answers, flush=True)
