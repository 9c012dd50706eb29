"""Shows one Formalera finding on real Triton. It needs torch, Triton and the kernel's own file.

    python THIS.py         Memory faults and races: in Triton's interpreter, with every access checked.
                           The rest: on the GPU, or in the interpreter if there is none.
    python THIS.py --gpu   Always compiled. A stray access then shows only if it crashes, or spoils a result.

Exit status: 1 the fault showed, 0 it did not, 3 this script cannot tell.
"""

import contextlib
import math
import os
import sys
import traceback
from typing import Any, NoReturn

import torch

from formalera.reports.repro.standalone.callee import Callee, mismatch, pin_configs, set_up
from formalera.reports.repro.standalone.case import CANNOT_TELL, CASE, NOT_SHOWN, SHOWN, finish, tensors_in
from formalera.reports.repro.standalone.interpreter import AccessChecker, mend_interpreter

TRIES = 20  # At each size, for a fault that is a matter of timing.


def judge_bands(output: torch.Tensor) -> NoReturn:
    """The device's last bits decide which elements show a loss in floats, so the finding lists several."""
    for element, least, greatest in CASE["bands"]:
        got = output[element].double().item()
        if not (math.isinf(got) if math.isinf(least) else least <= got <= greatest):
            allowed = f"the reference's roundings allow {least:.9g} to {greatest:.9g}"
            finish(SHOWN, f"{CASE['output']}{list(element)} is {got:.9g}, and {allowed}")
    if os.environ["TRITON_INTERPRET"] == "1":
        finish(CANNOT_TELL, "it is accurate here, but the interpreter does not round as a GPU does")
    finish(NOT_SHOWN, "it is as accurate as the reference")


def judge_element(output: torch.Tensor) -> NoReturn:
    if CASE["bands"]:
        judge_bands(output)
    got, name = output[CASE["element"]].item(), f"{CASE['output']}{list(CASE['element'])}"
    if CASE["check"] == "undefined":
        if output.dtype == torch.bool:
            finish(CANNOT_TELL, f"{name} is {got}, and a bool cannot be poisoned")
        poisoned = math.isnan(got) if output.is_floating_point() else got == torch.iinfo(output.dtype).max
        if not poisoned and output.dtype == torch.bfloat16 and os.environ["TRITON_INTERPRET"] == "1":
            finish(CANNOT_TELL, f"{name} is {got}, but the interpreter's bfloat16 arithmetic can lose a NaN; try f16")
        finish(SHOWN if poisoned else NOT_SHOWN, f"{name} is {got}, with all that is uninitialised poisoned")
    wrong, right = float(CASE["wrong"]), float(CASE["right"])
    text = f"{name} is {got:.6g}; it should be {right:.6g}, and the finding says {wrong:.6g}"
    if math.isnan(right):
        finish(NOT_SHOWN if math.isnan(got) else SHOWN, text)
    if math.isinf(right):
        finish(NOT_SHOWN if got == right else SHOWN, text)
    rounding = 4 * torch.finfo(output.dtype).eps if output.is_floating_point() else 0
    if math.isfinite(wrong) and abs(wrong - right) <= rounding * abs(right):
        finish(CANNOT_TELL, f"{text}: rounding hides the gap")
    if abs(got - right) < CASE["tolerance"] * (1 + abs(right)):
        finish(NOT_SHOWN, f"{text}: that is within the tolerance")
    nearer_right = math.isfinite(got) and (not math.isfinite(wrong) or abs(got - right) < abs(got - wrong))
    finish(NOT_SHOWN if nearer_right else SHOWN, text)


def judge_state(callee: Callee, arguments: list[Any]) -> NoReturn:
    """Compares the first call on these tensors with a later one."""
    from triton.runtime.jit import KernelInterface

    launches: list[list[Any]] = []
    index = KernelInterface.__getitem__

    def noting(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            launches[-1].append([a for a in (grid, *args, *kwargs.values()) if isinstance(a, int | float | tuple)])
            return index(kernel, grid)(*args, **kwargs)

        return launch

    KernelInterface.__getitem__ = noting
    results, last = [], max(2, 1 + sum(count for _, count in CASE["earlier"]))
    for number in range(1, last + 1):
        launches.append([])
        outputs = callee.call(arguments)
        results += [[output.clone() for output in outputs]] if number in (1, last) else []
    for text in filter(None, (mismatch(b, a, "the first call's") for a, b in zip(*results, strict=False))):
        finish(SHOWN, f"a result of call {last} {text}")
    if launches[0] != launches[-1]:
        finish(SHOWN, f"the first call launches with {launches[0]}, and call {last} with {launches[-1]}")
    finish(NOT_SHOWN, f"call {last} does what the first does")


def judge_compiled(callee: Callee) -> NoReturn:
    """The interpreter runs everything in order and takes no hints, so it cannot show these."""
    for described in (CASE["arguments"], *CASE["larger"]):
        shapes = ", ".join(f"{given['name']}{list(given['shape'])}" for given in described if "shape" in given)
        first = None
        for _ in range(TRIES):
            torch.manual_seed(0)
            try:
                outputs = callee.call(callee.arguments(described))
            except Exception as error:
                finish(SHOWN, f"with {shapes} it raises {type(error).__name__}: {str(error).splitlines()[0]}")
            first = first or outputs
            texts = [mismatch(b, a, "an earlier run's") for a, b in zip(first, outputs, strict=True)]
            if text := callee.difference(described) if callee.reference else next(filter(None, texts), None):
                finish(SHOWN, f"with {shapes}, {text if callee.reference else f'a result {text}'}")
    finish(CANNOT_TELL, "every run gave the same right result" if callee.reference else "every run gave one result")


def judge_against_reference(callee: Callee) -> NoReturn:
    if text := callee.difference(CASE["arguments"]):
        finish(SHOWN, text)
    finish(NOT_SHOWN, "it agrees with the reference")


def main(stack: contextlib.ExitStack) -> None:
    check, has_gpu, compiled = CASE["check"], torch.cuda.is_available(), sys.argv[1:] == ["--gpu"]
    if sys.argv[1:] and not compiled:
        finish(CANNOT_TELL, "the only option is --gpu")
    if not has_gpu and (compiled or CASE["tensor_cores"] or check in ("trials", "launch", "compiled")):
        finish(CANNOT_TELL, "this needs a GPU, and there is none")
    checked = not compiled and (check in ("access", "race", "undefined") or (check == "grid" and not has_gpu))
    os.environ["TRITON_INTERPRET"] = str(int(checked or not has_gpu))
    print(*CASE["finding"], "in Triton's interpreter:" if checked or not has_gpu else "on the GPU:", sep="\n")
    if checked or not has_gpu:
        mend_interpreter()
    with contextlib.ExitStack() as loading:
        early = {
            text.removesuffix(" at import"): a for text, a in CASE["answers"].items() if text.endswith(" at import")
        }
        set_up(loading, {**CASE["answers"], "grad mode": "enable_grad", **early})
        callee = Callee("cuda" if has_gpu else "cpu")
    set_up(stack, CASE["answers"])
    if check != "trials":
        pin_configs()
    for described, count in CASE["earlier"] if check != "state" else ():
        for _ in range(count):
            callee.call(callee.arguments(described))
    if check == "compiled" or (check == "race" and compiled):
        judge_compiled(callee)
    if check in ("starts", "differs"):
        judge_against_reference(callee)
    arguments = callee.arguments(CASE["arguments"])
    named = callee.load(0, arguments)
    before = named[CASE["input"]].clone() if check == "changed" else None
    if check == "state":
        judge_state(callee, arguments)
    if check == "undefined":
        torch.use_deterministic_algorithms(True, warn_only=True)  # Then torch.empty gives NaNs, or the largest integer.
    checker = AccessChecker(tensors_in(arguments)) if checked else None
    try:
        outputs = callee.call(arguments)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        # With no GPU, a wrapper may raise for want of one.
        expected = check in ("raises", "launch") and (has_gpu or type(error).__name__ == CASE.get("error"))
        if expected or (check == "grid" and "invalid argument" in text) or (check == "access" and "illegal" in text):
            finish(SHOWN, f"it raises {text}")
        if checker and checker.elsewhere:
            finish(SHOWN, checker.elsewhere)
        raise
    if checker and checker.elsewhere:
        finish(SHOWN, checker.elsewhere)
    if before is not None:
        changed = int((before.double() != named[CASE["input"]].double()).sum())
        finish(SHOWN if changed else NOT_SHOWN, f"{CASE['input']} has changed in {changed} of its elements")
    if "element" in CASE:
        output = outputs[CASE["position"]] if "position" in CASE else named[CASE["output"]]
        # The device's last bits decide which rows have a NaN.
        has_nan = CASE["bands"] and callee.reference and not output[CASE["element"]].isnan() and output.isnan().any()
        if has_nan and not CASE["backward"] and (gap := callee.difference(CASE["arguments"])):
            finish(SHOWN, f"it has NaNs elsewhere: {gap}")
        judge_element(output)
    if callee.reference and not (checked or CASE["backward"]) and (gap := callee.difference(CASE["arguments"])):
        finish(SHOWN, gap)
    if (checked and check == "access") or (has_gpu and check in ("grid", "raises", "launch")):
        finish(NOT_SHOWN, "the call ran to its end")
    finish(CANNOT_TELL, "it returns " + (", ".join(f"{t.dtype}{list(t.shape)}" for t in outputs) or "no tensor"))


if __name__ == "__main__":
    try:
        with contextlib.ExitStack() as modes:
            main(modes)
    except Exception:  # Python's own status for it would read as "the fault showed".
        traceback.print_exc()
        finish(CANNOT_TELL, "the call failed for another reason")
