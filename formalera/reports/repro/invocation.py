"""Records how a function was called, so that a script can call it again."""

from __future__ import annotations

import inspect
import os
from pathlib import Path

from formalera.engine.ir import serial
from formalera.engine.ir.verdict import Harness, Invocation
from formalera.targets.jobs import Job
from formalera.targets.options import Options
from formalera.targets.sources import Module, Source


def invocation_of(source: Source, job: Job, options: Options) -> Invocation | None:
    """None if a script could not make the same call."""
    target = _address(source, job.attribute)
    named, usual = options.reference, "Model" if job.mode else "reference"
    reference = _address(named.source, named.attribute or usual) if named else None
    if target is None or (job.is_class and reference is None) or any("." in name for name in job.call.keywords):
        return None
    harness = Harness(not options.eval, options.copy_weights, job.is_class) if job.mode and reference else None
    outputs = tuple(output.name for output in job.spec.outputs) if job.spec else ()
    invocation = Invocation(
        *target, job.call.signature, job.call.keywords, outputs, options.backward, reference, harness, options.tolerance
    )
    try:
        serial.dumps(invocation)
    except serial.FormatError:
        return None
    return invocation


def _address(source: Source, attribute: str | None) -> tuple[str, str | None, str] | None:
    """The path, module and attribute by which a script finds it."""
    file, module = None, None
    if isinstance(source, Module):
        file, module = str(source.near), source.name
    elif isinstance(source, Path):
        file = str(source)
    elif inspect.isfunction(source) or inspect.isclass(source):
        home = source.__globals__ if inspect.isfunction(source) else getattr(inspect.getmodule(source), "__dict__", {})
        file, attribute = home.get("__file__") if home.get(source.__name__) is source else None, source.__name__
    return None if file is None or attribute is None else (os.path.abspath(file), module, attribute)
