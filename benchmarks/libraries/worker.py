"""Analyses each target in a process of its own, which can be killed."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from census import kernel_id
from target import HERE, PACKAGES, Target

from formalera import frontends
from formalera.domains.core.budget import OutOfTime, deadline
from formalera.domains.core.primitives import Location
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import KernelLaunch, Trace
from formalera.engine.ir.verdict import Invocation, Verdict
from formalera.engine.judge import judge
from formalera.reports.repro.script import write_script
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, Pool, Task
from formalera.runtime.store import Record as Finding
from formalera.runtime.workers import Fork
from formalera.targets.jobs import Job, jobs_for
from formalera.targets.options import Options

Record = dict[str, Any]
_GRACE = 2.0  # Seconds between the cooperative deadline and the kill.


@cache
def _module(name: str, device: str) -> ModuleType:
    return frontends.load_module(HERE / name, device) if name.endswith(".py") else frontends.import_module(name, device)


def _relative(text: str) -> str:
    """With each path into a library starting at its package."""
    return re.sub(rf"/\S*/(?=({'|'.join(PACKAGES.values())})/)", "", text)


def _place(location: Location | None) -> str:
    return _relative(str(location or ""))


def _launched(trace: Trace, package: str) -> Record:
    plans = [path for plan in trace.plans for path in (plan, *plan.paths)]
    launches = [(plan.kernels[s.kernel], s) for plan in plans for s in plan.steps if isinstance(s, KernelLaunch)]
    return {
        "kernels": sorted({kernel_id(kernel.file, kernel.name, package) for kernel, _ in launches}),
        "regions": len(trace.plans),
        "configs": max((len(launch.variants) for _, launch in launches), default=0),
    }


def _scripts(target: Target, job: Job, verdict: Verdict, folder: Path) -> Iterator[Record]:
    """What `explain --repro` writes."""
    module, _, attribute = target.function.partition("::")
    path, name = (HERE / module, None) if module.endswith(".py") else (HERE, module)
    invocation = Invocation(str(path), name, attribute, job.call.signature, job.call.keywords, (), target.backward)
    for number, fault in enumerate(verdict.faults, 1):
        script = folder / f"{target.name.replace('/', '.')}-{number}.py"
        finding = Finding(
            target.name, None, verdict.domain, verdict.configs_total, replace(fault, invocation=invocation)
        )
        try:
            write_script(script, f"F-{number:04d}", finding)
            yield {"script": script.name}
        except UsageError as error:
            yield {"script": None, "interpreted": f"cannot tell: {error}"}


def _summary(verdict: Verdict, scripts: Iterator[Record]) -> Record:
    reason, location = verdict.undecided or verdict.gap or (verdict.reason, verdict.location)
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
            **script,
        }
        for fault, script in zip(verdict.faults, scripts, strict=True)
    ]
    result, reason = verdict.level or verdict.result, reason and _relative(reason)
    return {"result": result, "reason": reason, "at": _place(location), "faults": faults, "domain": verdict.domain}


def _analyse(state: None, target: Target, seconds: float, scripts: Path, launches: Path) -> Record:
    """Writes the launches to a file before it starts the proof, so that a kill does not lose them."""
    start, function = time.perf_counter(), _function(target)
    try:
        with deadline(seconds):
            (job,) = jobs_for(function, None, Options(None, target.args, target.where, target.mutates))
            signature = job.call.signature
            trace = frontends.trace(job.call.positional(function), signature, target.backward, target.device)
            traced = {"reason": "timed out in the proof", "trace_seconds": round(time.perf_counter() - start, 2)}
            launches.write_text(json.dumps(_launched(trace, target.package) | traced))
            verdict = judge(trace, signature, None, frontends.BUILDS)
        spent = {"cpu_seconds": round(sum(os.times()[:4]), 2)}  # With the compilers that it has run.
        return _summary(verdict, _scripts(target, job, verdict, scripts)) | spent
    except OutOfTime as error:
        return {"stack": _stack(error)}
    except Unsupported as error:
        return {"reason": error.reason, "at": _place(error.location)}
    except Exception as error:
        return {"reason": f"{type(error).__name__}: {error}", "stack": _stack(error)}


def _stack(error: BaseException) -> list[str]:
    return [f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in traceback.extract_tb(error.__traceback__)][:40]


def _function(target: Target) -> Callable[..., Any]:
    module, _, attribute = target.function.partition("::")
    return reduce(getattr, attribute.split("."), _module(module, target.device))


def analyse(targets: Sequence[Target], seconds: float, jobs: int, scripts: Path) -> Iterator[Record]:
    """The records in the order that they finish. Each fault's repro script is written to `scripts`."""
    frontends.warm_up()
    blank: Record = {"result": "UNKNOWN", "reason": "timed out in tracing", "at": "", "kernels": [], "faults": []}
    starts = []

    def task(number: int) -> Task[None, Record]:
        _function(targets[number])  # Imports are paid for here, once, and are not on the target's clock.
        starts.append(time.monotonic())
        arguments = targets[number], seconds, scripts, Path(folder, str(number))
        return Task(_analyse, arguments, seconds, group=number, grace=_GRACE)

    with tempfile.TemporaryDirectory() as folder, Pool(Fork(), jobs) as pool:
        for number, answer in pool.stream(map(task, range(len(targets)))):
            record = blank | {"name": targets[number].name, "limit": seconds}
            with suppress(FileNotFoundError, ValueError):
                record |= json.loads(Path(folder, str(number)).read_text())
            if isinstance(answer, Lost):
                answer = {"reason": f"the process {answer.death}"} if answer.death else {}
            yield record | answer | {"seconds": round(time.monotonic() - starts[number], 2)}
