"""What a worker makes of a sandbox that lies. Each forgery starts from a real trace."""

import json
import pickle
from dataclasses import replace
from functools import cache

import pytest
from rollouts import HONEST, IN_TORCH, SPEC, WRONG, edited

from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Cause, Sort, TermOp, const, integers, reals, var
from formalera.domains.terms.core import node
from formalera.engine.ir import serial
from formalera.engine.ir.plan import HOST_FLOAT, Builtin, Halt, Observation, Trace, View
from formalera.engine.ir.signature import Contents
from formalera.gate.messages import GateRequest, GateSettings, RolloutTask
from formalera.gate.sandbox import plans, rollout
from formalera.gate.sandbox.tasks import goal_of
from formalera.gate.service import worker

T = var("T")
TASK = RolloutTask(spec=SPEC)


def checked(source, tracer, task=TASK):
    return worker.check(GateRequest(source, task, GateSettings(120.0, "h100")), tracer)


@cache
def sent(source, task=TASK):
    """The trace of one of this file's own rollouts, made in this process."""
    messages = []

    def tracer(request, seconds):
        messages.append(rollout.run(pickle.loads(pickle.dumps(request))))
        return b""

    checked(source, tracer, task)
    return serial.loads(messages[0], Trace)


def verdict_on(message, task=TASK):
    text = message if isinstance(message, bytes) else serial.dumps(message).encode()
    reply = checked(HONEST, lambda request, seconds: text, task)
    assert reply.blame is None, reply.verdict.reason
    return reply.verdict


def plan_of(source=HONEST):
    (plan,) = sent(source).plans
    return plan


def with_plan(source=HONEST, **changes):
    return Trace((replace(plan_of(source), **changes),))


def with_launch(source=HONEST, **changes):
    return with_plan(source, steps=(replace(plan_of(source).steps[0], **changes),))


def with_kernel(**changes):
    return with_plan(kernels={"kernel": replace(plan_of().kernels["kernel"], **changes)})


def with_buffer(**changes):
    return with_plan(buffers=(replace(plan_of().buffers[0], **changes),))


def with_grid(x):
    return with_launch(variants=(replace(plan_of().steps[0].variants[0], grid=(x, ONE, ONE)),))


def with_line(line):
    return with_kernel(source=plan_of().kernels["kernel"].source + f"    {line}\n")


FORGERIES = {
    "no JSON": lambda: b"\xff PASSED",
    "deep JSON": lambda: b"[" * 100_000,
    "a pickle": lambda: pickle.dumps(sent(HONEST)),
    "a verdict": lambda: verdict_on(sent(HONEST)),
    "no plans": lambda: Trace(()),
    "an empty region": lambda: with_plan(WRONG, region=FALSE),
    "a region that is a number": lambda: with_plan(region=ONE),
    "a halt outside its region": lambda: with_plan(WRONG, halt=Halt("contract", "", None), example={"T": 0}),
    "a halt of no known kind": lambda: with_plan(WRONG, halt=Halt("fine", "", None)),
    "a launch with no configs": lambda: with_launch(WRONG, variants=()),
    "a list for a tuple": lambda: with_plan(steps=list(plan_of().steps)),
    "a buffer named as an input": lambda: with_buffer(name="x"),
    "a buffer with contents": lambda: with_buffer(contents=Contents(ZERO, ZERO)),
    "a buffer with gaps": lambda: with_buffer(layout="strided"),
    "negative sizes": lambda: with_buffer(sizes=(-T, const(-5120))),
    "a view of nothing": lambda: with_plan(outputs=(View("z", ZERO, (), ()),)),
    "a free variable": lambda: with_grid(var("U")),
    "a within node": lambda: with_grid(integers.within(T, 1, 1)),
    "an opaque node": lambda: with_grid(reals.opaque("n", (), Sort.INT)),
    "an unknown node": lambda: with_grid(reals.unknown(Cause(reals.UNMODELLED, ""), Sort.INT, ())),
    "a read": lambda: with_grid(reals.read("x", (ZERO, ZERO), Sort.INT)),
    "a real grid": lambda: with_grid(reals.exp(T)),
    "a fractional weight": lambda: with_grid(node(TermOp.POLYNOMIAL, Sort.INT, (T,), (0.5,))),
    "a launch option": lambda: with_launch(
        variants=(replace(plan_of().steps[0].variants[0], options={"ir_override": 1}),)
    ),
    "a kernel that opens a file": lambda: with_line("open('file', 'w')"),
    "a kernel that imports": lambda: with_line("import torch"),
    "a kernel that digs": lambda: with_line("row.__class__"),
    "code beside the kernel": lambda: with_kernel(source=plan_of().kernels["kernel"].source + "print()\n"),
    "a withheld builtin": lambda: with_kernel(
        globals={**plan_of().kernels["kernel"].globals, "f": Builtin("python.eval")}
    ),
    "other parameters": lambda: with_kernel(parameters=plan_of().kernels["kernel"].parameters[::-1]),
}


def test_the_real_traces_get_their_verdicts():
    assert (verdict_on(sent(HONEST)).level, verdict_on(sent(WRONG)).result) == ("PROVED", "FAILED")


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forgery_is_not_accepted(name):
    verdict = verdict_on(FORGERIES[name]())
    assert verdict.result == "UNKNOWN" and verdict.reason.startswith("its trace is not accepted")


def test_coverage_is_worked_out_again():
    assert verdict_on(with_plan(region=T <= 4096)).level == "BOUNDED"
    parts = [
        replace(plan_of(), region=region, example={"T": at}) for region, at in ((T <= 7, 1), (T >= 9, 9), (T >= 8, 8))
    ]
    assert verdict_on(Trace(tuple(parts[:2]))).level == "BOUNDED"
    assert verdict_on(Trace(tuple(parts), TRUE)).level == "PROVED"


def test_a_term_is_built_again_in_its_canonical_form():
    message = serial.dumps(with_grid(node(TermOp.POLYNOMIAL, Sort.BOOL, (T, T), (2, -1)))).encode()
    assert plans.validated(message, goal_of(TASK, "h100").spec.signature, "h100").plans[0].steps == plan_of().steps


def test_claims_that_would_soften_the_verdict_are_dropped():
    lies = {"assumptions": ("all is well",), "triton": (3, 0), "given": frozenset("y"), "paths": (plan_of(),)}
    assert verdict_on(with_plan(**lies)) == verdict_on(sent(HONEST))
    assert verdict_on(with_plan(WRONG, **lies)).result == "FAILED"


@pytest.mark.parametrize("answer", [True, False, None])
def test_a_path_counts_only_if_the_worker_proves_that_it_is_taken(answer):
    test = Observation("a test", View("x", ZERO, (), ()), 0, answer)
    halt = Halt("unsupported", "it reads", None)
    for observed in (test,), ():
        path = replace(plan_of(), region=TRUE, observed=observed)
        assert verdict_on(with_plan(halt=halt, steps=(), outputs=(), paths=(path,))).result == "UNKNOWN"


@pytest.mark.parametrize(
    "argument",
    [
        (HOST_FLOAT,),
        (HOST_FLOAT, 1e-6),
        (HOST_FLOAT, View("w", ZERO, (const(2),), (ONE,))),
        (HOST_FLOAT, View("w", const(-1), (), ())),
        (HOST_FLOAT, View("y", ZERO, (), ())),
    ],
)
def test_a_forged_float_does_not_pass(argument):
    (variant,) = plan_of().steps[0].variants
    forged = replace(variant, arguments=tuple(argument if type(a) is float else a for a in variant.arguments))
    assert forged != variant and verdict_on(with_launch(variants=(forged,))).result != "PASSED"


def test_torch_arithmetic_cannot_pass_for_a_copy():
    text = serial.dumps(sent(edited(after=f"y = {IN_TORCH}")))
    assert '"arithmetic":true' in text
    verdict = verdict_on(text.replace('"arithmetic":true', '"arithmetic":false').encode())
    assert verdict.result == "FAILED" and "torch does the work" in verdict.faults[0].message


def test_a_formula_is_derived_from_the_call_whatever_was_sent():
    plan = plan_of(edited(after="y = y.clone()"))
    launch, copy = plan.steps
    zero = replace(copy, formula=ZERO, indices=(T, T))
    assert verdict_on(Trace((replace(plan, steps=(launch, zero)),))).level == "PROVED"
    renamed = replace(copy, name="aten.neg", call=replace(copy.call, arguments={"self": copy.call.arguments["self"]}))
    assert verdict_on(Trace((replace(plan, steps=(launch, renamed)),))).result == "FAILED"


def leaves(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from leaves(item, (*path, key))


def test_damage_anywhere_in_a_trace_is_read_or_refused():
    text, signature = serial.dumps(sent(edited(after="y = y.clone()"))), goal_of(TASK, "h100").spec.signature
    paths, refused = [*leaves(json.loads(text))][1:], 0
    for number, (*path, last) in enumerate(paths):
        part = document = json.loads(text)
        for key in path:
            part = part[key]
        part[last] = [None, -1, "x", [], {}, 0.5, True][number % 7]
        try:
            plans.validated(json.dumps(document).encode(), signature, "h100")
        except serial.FormatError:
            refused += 1
    assert len(paths) / 2 < refused < len(paths)
