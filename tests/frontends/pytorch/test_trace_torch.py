"""Torch operations between launches, against real torch on the CPU."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hosting import N, T, copy, halt_of, only_plan, plan_at, signature

from formalera.domains.core.dtypes import BF16
from formalera.domains.terms import FALSE, ZERO, const, substitute
from formalera.domains.terms.core import rebuild, unbind
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.logic import truth
from formalera.engine.ir.plan import View
from formalera.frontends import trace

MOST = 3


def assigned(x):
    y = x.new_zeros(x.shape[0], x.shape[1] + 2)
    y[:, 1:-1] = x
    y[0].fill_(2.5)
    return y.mul_(3)


MODELLED = {
    "views": lambda x: (x.t(), x[:, None], x[1:, ::2], x[-1], x[None].expand(2, -1, -1), x.squeeze(), x.detach()),
    "reshape": lambda x: (x.reshape(-1), x.t().reshape(-1, 1, x.shape[0]), x.flatten(), x.unflatten(0, (1, -1))),
    "split": lambda x: (*x.chunk(2, -1), x.narrow(0, 0, 1)),
    "copies": lambda x: (x.clone(), x.t().clone(), x.t().contiguous(), x[:, ::2].clone(), x.to(x.device)),
    "casts": lambda x: (x.double(), x.bool().long().float(), (x.bool().long() * 300).to(torch.int8)),
    "fills": lambda x: (torch.zeros_like(x), x.new_ones(3), torch.full(x.shape, len(x) / 2, device=x.device)),
    "assignment": assigned,
    "arange": lambda x: torch.arange(1, len(x) + 3, 2, device=x.device) * 3 - 1,
    "table": lambda x: torch.tensor([[1.5, 2.0], [3.0, 4.0]], device=x.device),
    "cat": lambda x: torch.cat([x, 2 * x[:, :1]], 1),
    "arithmetic": lambda x: ((1 - x) * x[0] / len(x), torch.add(x, x[:, :1], alpha=2), x.t() ** 2, -x.abs()),
    "functions": lambda x: (x.exp().log(), F.silu(x), x.relu(), x.clamp(-1, 2), x.tanh(), (x * x + 1).rsqrt()),
    "reductions": lambda x: (x.sum(), x.sum(0), x.mean(-1, keepdim=True), x.amax(1)),
    "inference mode": torch.inference_mode()(lambda x: x.t().contiguous().reshape(-1).to(torch.float64)),
}


def addresses(view, sizes):
    shape = [evaluate(size, sizes) for size in view.sizes]
    at = np.full(shape, evaluate(view.offset, sizes))
    for index, stride in zip(np.indices(shape), view.strides, strict=True):
        at = at + index * evaluate(stride, sizes)
    return at


def value_of(term, sources):
    """Evaluates a closed formula, with its reads and reductions replaced by numbers."""

    def close(term):
        if term.op == "read":
            return number(sources[int(term.data)][tuple(evaluate(i, {}) for i in term.args)])
        if term.op == "select":
            return close(term.args[1 if evaluate(close(term.args[0]), {}) else 2])
        if term.op in ("sum", "most"):
            variables, where, body = unbind(term)
            points = itertools.product(map(const, range(MOST)), repeat=len(variables))
            points = [dict(zip(variables, point, strict=True)) for point in points]
            values = [value_of(substitute(body, p), sources) for p in points if substitute(where, p) is truth(True)]
            return number(sum(values) if term.op == "sum" else max(values))
        return rebuild(term, [close(arg) for arg in term.args])

    return evaluate(close(term), {})


def number(value):
    return const(Fraction(float(value)))


def run_plan(plan, sizes, storage):
    memory = {b.name: np.full(np.prod([evaluate(n, sizes) for n in b.sizes], dtype=int), np.nan) for b in plan.buffers}
    memory["x"] = storage.numpy().copy()
    constants = {size: const(value) for size, value in sizes.items()}
    for step in plan.steps:
        sources = [memory[view.buffer][addresses(view, sizes)] for view in step.sources]
        for index, address in np.ndenumerate(addresses(step.target, sizes)):
            at = dict(zip(step.indices, map(const, index), strict=True))
            memory[step.target.buffer][address] = value_of(substitute(step.formula, constants | at), sources)
    return [memory[view.buffer][addresses(view, sizes)] for view in plan.outputs]


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
@pytest.mark.parametrize("name", MODELLED)
def test_agrees_with_torch(name, layout):
    called_with = signature(T, N, most=MOST, layout=layout)
    result, (parameter,) = trace(MODELLED[name], called_with), called_with.tensors
    assert result.uncovered is FALSE
    storage = torch.randn(32, generator=torch.Generator().manual_seed(0)) * 3
    for t, n, gap in itertools.product((1, MOST), (1, 2, MOST), (0, 2) if layout == "strided" else (0,)):
        sizes = {T: t, N: n, parameter.pitch: n + gap}
        x = storage.as_strided((t, n), [evaluate(stride, sizes) for stride in parameter.strides])
        plan, expected = plan_at(result, sizes), MODELLED[name](x)
        assert plan.halt is None
        expected = expected if isinstance(expected, tuple) else (expected,)
        for view, ours, theirs in zip(plan.outputs, run_plan(plan, sizes, storage), expected, strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-4, atol=1e-5)
            assert (view.buffer == "x") == (theirs.untyped_storage().data_ptr() == storage.data_ptr())
            for stride, real, size in zip(view.strides, theirs.stride(), theirs.shape, strict=True):
                assert evaluate(stride, sizes) == real or (size <= 1 and view.buffer != "x")


def test_an_allocation_is_a_buffer_in_memory_order_named_after_its_variable():
    def host(x):
        y = torch.empty_like(x)
        return y

    plan = only_plan(host, signature(T, N, layout="transposed"))
    assert [(b.name, b.sizes) for b in plan.buffers] == [("y", (N, T))]
    assert (plan.steps, plan.outputs) == ((), (View("y", ZERO, (T, N), (const(1), T)),))


def test_a_narrowing_cast_is_marked_and_a_widening_one_is_not():
    widen, narrow = only_plan(lambda x: x.float().half(), signature(dtype=BF16)).steps
    assert (widen.formula.op, narrow.formula.op) == ("read", "rounded")
    assert not widen.arithmetic and not narrow.arithmetic


@pytest.mark.parametrize(
    ("operation", "writes"),
    [
        (lambda x: x.median(0), 2),
        (lambda x: torch.atan(x), 1),
        (lambda x: x[:, 1:].copy_(x[:, :-1]), 1),
        (lambda x: torch._foreach_zero_([x, x.clone()]), 2),
        (lambda x: torch.atan(x, out=torch.empty_like(x)), 1),
    ],
)
def test_other_writes_are_recorded_without_a_formula(operation, writes):
    steps = only_plan(operation, signature(4, 4)).steps
    assert sum(step.formula is None and step.arithmetic for step in steps) == writes


def test_a_random_fill_has_no_formula_and_is_no_arithmetic():
    fill = only_plan(lambda x: x.clone().uniform_(), signature(4, 4)).steps[-1]
    assert (fill.formula, fill.sources, fill.arithmetic) == (None, (), False)


def test_batch_norm_writes_its_running_statistics():
    plan = only_plan(lambda x: F.batch_norm(x.clone(), x[0], x[1], training=True), signature(4, 4))
    assert any(step.target.buffer == "x" for step in plan.steps)


@pytest.mark.parametrize("operation", [lambda x: F.pad(x, (0, 3)), lambda x: x.roll(1), lambda x: x.cummax(0)[0]])
def test_other_operations_get_the_right_sizes(operation):
    result = trace(operation, signature(most=4))
    for n in range(1, 5):
        (size,) = plan_at(result, {T: n}).outputs[0].sizes
        assert evaluate(size, {T: n}) == len(operation(torch.ones(n)))


OUTSIDE = torch.ones(8)


def on_another_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return x.clone()


def under_autocast(x):
    with torch.autocast("cuda"):
        return x[None] @ x[:, None]


@pytest.mark.parametrize(
    "action",
    [
        lambda x: int(x[0].item()),
        lambda x: 1 if x.max() > 0 else 2,
        lambda x: x.tolist(),
        lambda x: x.to("cpu"),
        lambda x: x[x > 0],
        lambda x: torch.zeros(8).copy_(x),
        lambda x: torch.empty_like(x, device="cpu"),
        lambda x: x + x[:3],
        lambda x: x * OUTSIDE,
        lambda x: OUTSIDE.cuda(),
        lambda x: copy[(1,)](OUTSIDE, x, 8),
        lambda x: copy[(1,)](x.view(torch.int32), x, 8),
        lambda x: copy[(1,)](x, x, x.data_ptr()),
        lambda x: x.data_ptr() // 64,
        lambda x: x.data_ptr() % 128,
        lambda x: x.untyped_storage().fill_(0),
        lambda x: x.resize_(16),
        lambda x: x.to("cuda:1"),
        lambda x: torch.cuda.CUDAGraph(),
        lambda x: torch.cuda.Event(),
        lambda x: torch.cuda.mem_get_info()[0] % 2,
        lambda x: __import__("threading").Thread(target=x.zero_).start(),
        on_another_stream,
        under_autocast,
    ],
)
def test_what_is_not_modelled_is_unsupported_even_if_caught(action):
    def host(x):
        try:
            action(x)
        except BaseException:
            return x.clone()

    halt = halt_of(host)
    assert (halt.kind, halt.location.file) == ("unsupported", __file__)


@pytest.mark.parametrize("action", [lambda x: x.view(3), lambda x: x + x[:3], lambda x: x[8], lambda x: x.nonsense])
def test_a_call_that_torch_would_refuse_breaks_the_contract(action):
    assert halt_of(action).kind == "contract"


@pytest.mark.parametrize("name", MODELLED)
def test_no_modelled_operation_pins_a_size(name):
    result = trace(MODELLED[name], signature(T, N))
    assert result.uncovered is FALSE and len(result.plans) <= 8


@pytest.mark.parametrize(
    ("scan", "dtype"),
    [
        (lambda x: x.cumsum(0), "f32"),
        (lambda x: x.int().cumprod(-1), "i64"),
        (lambda x: x.cumsum(1, dtype=torch.float16), "f16"),
    ],
)
def test_a_scan_is_contiguous_and_widens_integers(scan, dtype):
    plan = only_plan(scan, signature(T, N, layout="transposed"))
    (view,) = plan.outputs
    assert (view.sizes, view.strides) == ((T, N), (N, const(1)))
    assert [str(buffer.dtype) for buffer in plan.buffers if buffer.name == view.buffer] == [dtype]
