"""Checks the verifier's parts on one program at one size: its types, its intervals and its concrete evaluator.

`check` patches Triton for good, so call it only in a process that is thrown away.
"""

import ast
import contextlib
import io
import random
import re
import runpy
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from soundness import machine
from soundness.memory import GaveUp, Wrong
from soundness.subjects import Subject
from soundness.trials import Call, Trial
from triton.compiler import CompilationError
from triton.runtime.jit import JITFunction

from formalera import frontends
from formalera.domains.core.primitives import Register
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.errors import Invalid, Split, Unsupported
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.stage import Stage
from formalera.engine.lowering import lower
from formalera.engine.lowering.builtins import table
from formalera.engine.lowering.emit.values import Unsettled
from formalera.engine.plugins.programs import ObservedRegisters
from formalera.engine.refute.replay import PATTERNS, Arithmetic, Cells, Inconclusive, Inputs, Replay, program
from formalera.engine.refute.replay.layout import numbers
from formalera.targets.shapes import parse_signature

CHECKS = ("types", "intervals", "values")
Types = set[tuple[int, str]]  # Each line that assigns, with each type that it gives its variable.
_REFUSED: Types = {(0, "refused")}
_FUEL = 20_000
_PATTERNS = [p for p in PATTERNS if p.scale == 1 and p.factors == (1,) and p.shape in ("normal", "tied", "sparse")]


class Disagreement(Exception):
    pass


class Skipped(Exception):
    """There is nothing to compare."""


class _Printing(ast.NodeTransformer):
    """Makes jit functions print the type of each variable that they assign, as they are compiled."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return self.generic_visit(node) if node.decorator_list else node

    def visit_Assign(self, node: ast.Assign | ast.AugAssign) -> list[ast.AST]:
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        names = (name.id for name in ast.walk(target) if isinstance(name, ast.Name))
        return [node, *(ast.parse(f"tl.static_print({node.lineno}, {name})") for name in names)]

    visit_AugAssign = visit_Assign


def _spelled(value: Any) -> str:
    value = value.register if isinstance(value, Unsettled) else value
    if not isinstance(value, Register):
        return repr(value)
    dtype = value.dtype
    name = {"bool": "int1", "bf16": "bf16"}.get(dtype.name) or f"{dtype.kind.replace('float', 'fp')}{dtype.bits}"
    return f"{name}{list(value.shape)}"


class _Lowered:
    """The program as the engine has it, for all the sizes that compile as these do."""

    def __init__(self, path: Path, inputs: Inputs) -> None:
        self.inputs, self.types = inputs, Types()
        trace = frontends.trace(frontends.load_module(path).run, inputs.signature)
        plans = [plan for plan in trace.plans if evaluate(plan.region, inputs.sizes) and plan.halt is None]
        if not plans:
            raise Skipped("the host function halts")
        self.plan, self.facts = plans[0], Facts.of(plans[0].region)
        self.buffers = {tensor.name: tensor for tensor in (*inputs.signature.tensors, *self.plan.buffers)}
        noting = {"tl.static_print": lambda _, line, value: self.types.add((line, _spelled(value)))}
        with mock.patch.dict(table._TABLE, noting):
            self.stages = self._stages()

    def _stages(self) -> list[Stage] | None:
        """None if the lowering refuses the kernel."""
        self.types.clear()
        try:
            return [
                Stage(step)
                if isinstance(step, Compute)
                else Stage(
                    step, step.variants[0], lower(self.plan, step, step.variants[0], self.buffers, self.facts).program
                )
                for step in self.plan.steps
            ]
        except Split as split:
            holds = evaluate(split.condition, self.inputs.sizes)
            self.facts = self.facts.assume(split.condition if holds else ~split.condition)
            return self._stages()
        except Invalid:
            self.types = _REFUSED
            return None
        except Unsupported as error:
            raise Skipped("the lowering does not model it") from error

    def replay(self, arithmetic: Arithmetic) -> Replay:
        if self.stages is None:
            raise Skipped("it does not compile")
        return Replay(self.buffers, self.stages, self.inputs, arithmetic=arithmetic)

    def output(self, arithmetic: Arithmetic) -> Cells:
        replay, view = self.replay(arithmetic), self.plan.outputs[0]
        cells = replay.read(view, np.indices(numbers(view.sizes, self.inputs.sizes)))
        for index in (index for index, stage in enumerate(self.stages or ()) if stage.variant):
            for pid in product(*map(range, replay.grid(index))):  # Also those that the output does not need.
                replay.run(index, pid)
        if any(run.violations for run in replay.runs.values()):
            raise Skipped("the replay shows a fault")
        return cells


def _types(lowered: _Lowered, call: Callable[[str], Any]) -> int:
    def compile_only(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        machine._compile(kernel, args, keywords)

    try:
        with mock.patch.object(JITFunction, "run", compile_only), contextlib.redirect_stdout(io.StringIO()) as printed:
            call("cpu")
        lines = (re.sub(r"constexpr\[(.*?)\]", r"\1", line).split(" ", 1) for line in printed.getvalue().splitlines())
        theirs = {(int(line), text) for line, text in lines}
    except (CompilationError, RuntimeError, TypeError):
        theirs = _REFUSED
    ours = lowered.types
    if 1 in lowered.inputs.sizes.values() and _REFUSED not in (ours, theirs):
        # Triton makes an argument of 1 a constant, and so may skip a branch that the lowering keeps.
        ours = {(line, text) for line, text in ours if line in dict(theirs)}
    if theirs != ours:
        raise Disagreement(f"Triton has {sorted(theirs - ours)}, the lowering {sorted(ours - theirs)}")
    return len(theirs)


def _intervals(lowered: _Lowered) -> int:
    checked = Counter[Register]()

    def observe(launch: Launch, register: Register, tiles: Mapping[Register, Any]) -> None:
        if register.dtype.is_integer:
            claimed, tile = launch.range_of(register), tiles[register]
            if not claimed.lo <= int(tile.min()) <= int(tile.max()) <= claimed.hi:
                raise Disagreement(f"{register} holds {tile.min()}..{tile.max()}, outside {claimed}")
            checked[register] += (claimed.lo, claimed.hi) != register.dtype.limits

    replay = lowered.replay(Arithmetic())
    for index, stage in enumerate(lowered.stages or ()):
        if stage.variant and stage.program is not None:
            launch = Launch(stage.program, stage.variant.grid, lowered.facts)
            observed = partial(_observed, partial(observe, launch))
            with mock.patch.object(program, "Registers", observed):
                for pid in product(*map(range, replay.grid(index))):
                    replay.run(index, pid)
    return checked.total()


def _observed(observe: Callable[..., None], arithmetic: Arithmetic, _spend: object) -> ObservedRegisters:
    return ObservedRegisters(arithmetic, observe)


def _values(lowered: _Lowered, call: Callable[[str], Any], on_gpu: bool) -> int:
    """A GPU rounds, so an element is left out there if rounding moves it far, as it may beside a comparison."""
    cells = lowered.output(Arithmetic())
    ours, compared = cells.values, ~(cells.undefined | cells.unmodelled)
    if on_gpu:
        rounded = lowered.output(Arithmetic(machine=True)).values
        output = call("cuda").cpu()
        theirs = (output.double() if output.is_floating_point() else output).numpy()
        compared &= np.isclose(rounded, ours, rtol=2e-2, atol=2e-2, equal_nan=True)
        tolerance = 5e-2
    else:
        machine.install()
        machine.use(state := machine.Machine(fuel=_FUEL))
        output = call("cpu")
        theirs = state.memory.unrounded(output)[0].numpy() if output.is_floating_point() else output.numpy()
        tolerance = 1e-6  # Triton's sigmoid and erf have float32 constants.
    if output.is_floating_point():
        agree = np.isclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        agree = ours == theirs
    if (off := compared & ~agree).any():
        at = tuple(np.argwhere(off)[0].tolist())
        raise Disagreement(f"element {list(at)} is {theirs[at]} on Triton, and {ours[at]} in the replay")
    return int(compared.sum())


def _outcome(check: Callable[[], int]) -> dict[str, Any]:
    try:
        return {"compared": check()}
    except Disagreement as error:
        return {"disagrees": str(error)}
    except (Skipped, Inconclusive, GaveUp) as error:
        return {"skipped": str(error)}
    except Wrong as error:  # The replay checks for no race, and for no limit of the device.
        return {"skipped" if str(error).startswith(("race", "grid")) else "disagrees": str(error)}


def check(subject: Subject, source: str, folder: Path, *, on_gpu: bool = False) -> dict[str, Any]:
    """On a GPU it checks only the values, and patches nothing."""
    rng, plain, printing = random.Random(subject.name), folder / "plain.py", folder / "printing.py"
    plain.write_text(source)
    printing.write_text(ast.unparse(_Printing().visit(ast.parse(source))))
    limits = {name: int(limit) for name, limit in (condition.split(" <= ") for condition in subject.where)}
    sizes = {name: rng.choice((1, limit, *rng.choices(range(2, limit), k=4))) for name, limit in limits.items()}
    signature = parse_signature(subject.args, subject.where)
    inputs = Inputs(signature, {var(name): size for name, size in sizes.items()}, rng.choice(_PATTERNS))
    shapes = {tensor.name: numbers(tensor.sizes, inputs.sizes) for tensor in signature.tensors}
    given = {name: np.array(inputs.read(name, np.indices(shape))) for name, shape in shapes.items()}

    def call(path: Path, device: str) -> Any:
        arguments = Call(subject.args, subject.where).arguments(Trial(sizes, given=given))
        return runpy.run_path(str(path))["run"](*(tensor.to(device) for tensor in arguments.values()))

    try:
        lowered = _Lowered(printing, inputs)
    except Skipped as reason:
        return {"at": sizes} | {name: {"skipped": str(reason)} for name in CHECKS}
    checks = {
        "types": partial(_types, lowered, partial(call, printing)),
        "intervals": partial(_intervals, lowered),
        "values": partial(_values, lowered, partial(call, plain), on_gpu),
    }
    return {"at": sizes} | {name: _outcome(checks[name]) for name in (["values"] if on_gpu else CHECKS)}
