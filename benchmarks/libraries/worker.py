"""Analyses one target in a process that can be killed."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable
from functools import cache, reduce
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from census import kernel_id
from target import HERE, Target

from formalera import frontends
from formalera._jobs import jobs_for
from formalera._requests import Options
from formalera.domains.budget import OutOfTime, deadline
from formalera.domains.primitives import Location
from formalera.engine.errors import Unsupported
from formalera.engine.plan import Launch, Trace
from formalera.engine.verdict import Verdict
from formalera.engine.verifier import judge

Record = dict[str, Any]
_GRACE = 1.0  # Seconds between the cooperative deadline and the kill.

warm_up = cache(frontends.warm_up)


@cache
def _module(name: str, device: str) -> ModuleType:
    return frontends.load_module(HERE / name, device) if name.endswith(".py") else frontends.import_module(name, device)


def _place(location: Location | None) -> str:
    return f"{location.file.rpartition('site-packages/')[2]}:{location.line}" if location else ""


def _launched(trace: Trace, package: str) -> Record:
    plans = [path for plan in trace.plans for path in (plan, *plan.paths)]
    launches = [(plan.kernels[s.kernel], s) for plan in plans for s in plan.steps if isinstance(s, Launch)]
    return {
        "kernels": sorted({kernel_id(kernel.file, kernel.name, package) for kernel, _ in launches}),
        "regions": len(trace.plans),
        "configs": max((len(launch.variants) for _, launch in launches), default=0),
    }


def _summary(verdict: Verdict) -> Record:
    reason, location = verdict.undecided or (verdict.reason, verdict.location)
    if verdict.level == "BOUNDED":
        reason = "the trace covers only some of the sizes"
    faults = [
        {
            "kind": fault.kind,
            "message": fault.message,
            "at": _place(fault.location),
            "sizes": dict(fault.witnesses[0].sizes),
            "shows": fault.witnesses[0].shows,
            "only_when": fault.only_when,
        }
        for fault in verdict.faults
    ]
    result = verdict.level or verdict.result
    return {"result": result, "reason": reason, "at": _place(location), "faults": faults, "domain": verdict.domain}


def _analyse(target: Target, function: Callable[..., Any], package: str, seconds: float, pipe: Connection) -> None:
    """Reports the launches before it starts the proof, so that a kill does not lose them."""
    start = time.perf_counter()
    try:
        with deadline(seconds):
            (job,) = jobs_for(function, None, Options(None, target.args, target.where, target.mutates))
            signature = job.call.signature
            trace = frontends.trace(job.call.positional(function), signature, target.backward, target.device)
            traced = {"reason": "timed out in the proof", "trace_seconds": round(time.perf_counter() - start, 2)}
            pipe.send(_launched(trace, package) | traced)
            pipe.send(_summary(judge(trace, signature, None)))
    except OutOfTime as error:
        pipe.send({"stack": _stack(error)})
    except Unsupported as error:
        pipe.send({"reason": error.reason, "at": _place(error.location)})
    except Exception as error:
        pipe.send({"reason": f"{type(error).__name__}: {error}", "stack": _stack(error)})


def _stack(error: BaseException) -> list[str]:
    return [f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in traceback.extract_tb(error.__traceback__)][:40]


def analyse(target: Target, package: str, seconds: float) -> Record:
    """Imports are paid for here, once, and are not on the clock."""
    warm_up()
    module, _, attribute = target.function.partition("::")
    function = reduce(getattr, attribute.split("."), _module(module, target.device))
    record: Record = {"result": "UNKNOWN", "reason": "timed out in tracing", "at": "", "kernels": [], "faults": []}
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_analyse, args=(target, function, package, seconds, writer)
    )
    start = time.monotonic()
    process.start()
    writer.close()
    try:
        while reader.poll(max(0, start + seconds + _GRACE - time.monotonic())):
            record |= reader.recv()
    except EOFError:
        process.join(_GRACE)
        if process.exitcode and record["result"] == "UNKNOWN":
            record["reason"] = f"the process died with status {process.exitcode}"
    finally:
        process.kill()
        process.join()
        reader.close()
    return record | {"name": target.name, "seconds": round(time.monotonic() - start, 2), "limit": seconds}
