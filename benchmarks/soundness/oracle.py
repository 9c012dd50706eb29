"""Runs a wrapper on real Triton beside its reference. It imports nothing from Formalera."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from soundness import machine
from soundness.machine import Machine
from soundness.memory import GaveUp, Memory, Wrong
from soundness.trials import Call, Trial

Function = Callable[..., Any]
_FUEL = 400  # Accesses and iterations of one run.
_AMPLE = 8  # Times as much, for a trial that matters most.
_RUNS_OF_FUEL = 5  # For all the runs together.
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_CONVERSIONS = {torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16}
_SLACK = 2e-5  # Of the largest output: literals and the host's arithmetic are float32.
_UNSEEN = 2.0**-23  # What float32 loses beside 1, as log(1 + x) does and log1p(x) does not.


@dataclass(frozen=True)
class Opinion:
    result: Literal["wrong", "not shown wrong", "could not run"]
    detail: str = ""
    runs: int = 0  # How many ran to their end.


class _Poisoning(TorchFunctionMode):
    def __init__(self, poison: float) -> None:
        self.poison = poison

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _ALLOCATORS and not result.is_meta:
            result.fill_(self.poison if result.is_floating_point() else 113)
        return result


class _InFloat64(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = torch.Tensor.double if function in _CONVERSIONS else function
        return function(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _outputs(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _compare(output: torch.Tensor, exact: torch.Tensor, own: torch.Tensor, state: Machine) -> None:
    """`exact` is the reference in float64, and `own` the reference in its own dtypes."""
    got, stored = state.memory.unrounded(output)
    defined, allowed = exact.isfinite(), torch.zeros(())
    if not defined.any():
        return
    drift = (own.double() - exact).abs()
    if not output.is_floating_point():
        allowed = drift.max() if state.rounding else allowed  # Rounded before a step, the reference moves too.
    else:
        info = torch.finfo(output.dtype)
        largest, ulp = exact[defined].abs().max(), info.eps * exact.abs().clamp(min=info.tiny)
        if state.rounding:
            defined &= own.isfinite() & (largest < info.max / 16)
            allowed = 8 * (drift[defined].max() if defined.any() else 0) + 2 * ulp + _SLACK * largest + _UNSEEN
        else:
            # The reference's own error beyond its last rounding tells how ill-conditioned the problem is.
            allowed = _SLACK * largest + 4 * (drift - ulp).clamp(min=0).nan_to_num(0, 0) + 2 * ulp * ~stored + 1e-12
            defined &= stored | (exact.abs() < info.max)
    if (off := defined & ~((got - exact).abs() <= allowed)).any():
        at = tuple(off.nonzero()[0].tolist())
        raise Wrong(f"{'precision' if state.rounding else 'value'}: {got[at]:.8g} for {exact[at]:.8g} at {list(at)}")


def _check_claim(output: torch.Tensor, exact: torch.Tensor, state: Machine, trial: Any) -> None:
    """A gap below the tolerance still counts if both of its ends are where a witness says."""
    at, wrong, right = trial.claim
    if len(at) == output.dim() and all(index < size for index, size in zip(at, output.shape, strict=True)):
        got = state.memory.unrounded(output)[0][at]
        if abs(got - wrong) + abs(exact[at] - right) < abs(wrong - right) / 4:
            raise Wrong(f"value, as claimed: {got:.12g} for {exact[at]:.12g} at {list(at)}")
        if trial.loss and state.rounding and abs(got - exact[at]) >= abs(wrong - right):
            raise Wrong(f"precision, no less than claimed: {got:.8g} for {exact[at]:.8g} at {list(at)}")


def _run(function: Function, reference: Function, call: Call, trial: Trial, state: Machine) -> None:
    arguments, pristine = call.arguments(trial), call.arguments(trial)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        buffer = state.memory.of(tensor)
        buffer.filling = call.ranges(trial.sizes).get(name, (1, 1))[1]
        if f"{name}=" in " ".join(text for text in call.args if text.endswith(":strided")):
            buffer.width, buffer.pitch = tensor.shape[-1], tensor.stride(-2)
    machine.use(state)
    try:
        with _Poisoning(trial.poison):
            outputs = _outputs(function(*arguments.values()))
    except Exception as error:
        if trial.programs is not None and "meta" in str(error).lower():
            raise GaveUp("the host reads a tensor") from error
        if isinstance(error, MemoryError) or "allocate" in str(error):
            raise GaveUp("out of memory") from error
        raise Wrong(f"raises: {type(error).__name__}: {' '.join(str(error).split())[-160:]}") from error
    if trial.programs is not None:
        return
    for name, tensor in tensors.items():
        if name not in call.mutates and not torch.equal(state.memory.unrounded(tensor)[0], pristine[name].double()):
            raise Wrong(f"changes an input: {name}")
    given = call.arguments(trial)
    own, wide = _outputs(reference(*pristine.values())), {name: _widened(value) for name, value in given.items()}
    updated = [name for name in call.mutates if not torch.equal(pristine[name], given[name])]  # The rest is scratch.
    with _InFloat64():
        exact = _outputs(reference(*wide.values()))
    for results, after in (outputs, tensors), (own, pristine), (exact, wide):
        results += [after[name] for name in updated]
    forms = [[(getattr(t, "dtype", None), getattr(t, "shape", None)) for t in side] for side in (outputs, own)]
    if forms[0] != forms[1]:
        raise Wrong(f"shape or dtype: {forms[0]} for {forms[1]}")
    for triple in zip(outputs, exact, own, strict=True):
        _compare(*triple, state)
        if trial.claim:
            _check_claim(*triple[:2], state, trial)


def _run_twice_if_in_doubt(function: Function, reference: Function, call: Call, trial: Trial, state: Machine) -> None:
    contrary = dataclasses.replace(state, contrary=True, memory=Memory())
    divided = dataclasses.replace(state, quotient=2, memory=Memory())
    try:
        _run(function, reference, call, trial, state)
    except Wrong as fault:
        # Before a step, as in ceil(log(1 + 1e-24)), even float64's last bit makes a gap that is not the formula's.
        if str(fault).startswith("value:"):
            with suppress(Wrong, GaveUp):
                _run(function, reference, call, trial, contrary)
                return
        raise
    if state.divided:
        _run(function, reference, call, trial, divided)
        if divided.trail != state.trail:
            raise Wrong("undefined: an address depends on a division by zero")


def examine(function: Function, reference: Function, call: Call, trials: Iterable[Trial]) -> Opinion:
    """Each trial runs with each autotune config. Call `machine.install` first."""
    runs, excuse, spent = 0, "", 0
    for trial in trials:
        if spent > _RUNS_OF_FUEL * _FUEL:
            break
        config, configs, tank = 0, 1, _FUEL * (_AMPLE if trial.ample else 1)
        while config < configs:
            state = Machine(trial.poison, config, trial.tuning, trial.rounding, trial.programs, tank)
            try:
                _run_twice_if_in_doubt(function, reference, call, trial, state)
                runs += 1
            except Wrong as fault:
                return Opinion("wrong", f"{fault}, with {dict(trial.sizes)}, {trial.draw}, config {config}", runs)
            except GaveUp as reason:
                excuse = excuse or str(reason)
            config, configs, spent = config + 1, state.configs, spent + min(tank - state.fuel, _FUEL) // state.configs
    return Opinion("not shown wrong" if runs else "could not run", excuse, runs)


def confirm(function: Function, reference: Function, call: Call, witness: Trial) -> Opinion:
    """Runs a witness whole, or else only its programs. It does not say what was in uninitialised memory."""
    witness = dataclasses.replace(witness, ample=True)
    if witness.given:
        whole = dataclasses.replace(witness, programs=None)
        changes: list[dict[str, Any]] = [{"rounding": True}, {"poison": 3e4}, {"poison": -3e4, "tuning": True}]
        opinion = examine(function, reference, call, [whole])
        if opinion.result == "not shown wrong":
            opinion = examine(function, reference, call, [dataclasses.replace(whole, **c) for c in changes])
        if opinion.result != "could not run":
            return opinion
    opinion = examine(function, reference, call, [witness])
    return opinion if opinion.result == "wrong" else Opinion("could not run")
