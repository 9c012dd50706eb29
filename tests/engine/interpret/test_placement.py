"""A declared tensor may have any stride on a dimension of size 1, and any aligned storage offset."""

from itertools import cycle

import pytest
import torch
import triton
import triton.language as tl
from row_kernels import BLOCK, asserts, double, double_kernel, doubled, row_sums, sum_rows
from triton.tools.tensor_descriptor import TensorDescriptor

import formalera
from formalera import frontends
from formalera.domains.terms import const, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.placement import RULED_OUT, is_unusual
from formalera.targets.shapes import parse_signature

ARGS, WHERE = ["x=f32[M,N]"], ["M <= 512", "N <= 64"]


def verify(function, reference, args=ARGS, where=WHERE):
    return formalera.verify(function, reference=reference, args=args, where=where, no_cache=True)


def ruled_out(result):
    return [text.removeprefix(RULED_OUT) for text in result.assumptions if text.startswith(RULED_OUT)]


@triton.jit
def column_sum_kernel(X, Y, M, N, row: tl.constexpr, col, BLOCK: tl.constexpr):
    rows, cols = tl.arange(0, 8), tl.arange(0, BLOCK) % N
    pointers, total = X + rows[:, None] * row + cols[None, :] * col, tl.zeros((8, BLOCK), tl.float32)
    for start in range(0, M, 8):
        total += tl.load(pointers, mask=(start + rows < M)[:, None], other=0.0)
        pointers += 8 * row
    tl.store(Y + tl.arange(0, BLOCK), tl.sum(total, 0), mask=tl.arange(0, BLOCK) < N)


def column_sums(x):
    y = x.new_empty(x.shape[1])
    column_sum_kernel[(1,)](x, y, *x.shape, x.stride(0), x.stride(dim=-1), BLOCK)
    return y


def width_of_a_new_tensor(x):
    return sum_rows(x, torch.empty(x.shape, device="cuda").stride(0), x.stride(0))


@pytest.mark.parametrize("function", [double, column_sums, width_of_a_new_tensor])
@pytest.mark.parametrize("layout", ["", ":transposed", ":strided"])
def test_a_stride_that_only_meets_index_zero_needs_no_further_plan(function, layout):
    plans = frontends.trace(function, parse_signature([ARGS[0] + layout], WHERE)).plans
    assert not any(is_unusual(plan) or plan.assumptions or plan.halt for plan in plans)


@triton.jit
def swizzled_kernel(X, M, N):
    i, j = tl.swizzle2d(tl.program_id(0), tl.program_id(1), tl.cdiv(M, 16), tl.cdiv(N, 16), 8)
    X.store([i * 16, j * 16], X.load([i * 16, j * 16]).T.T * 2)


def test_a_descriptor_of_a_single_row_needs_no_further_plan():
    def run(x):
        grid = triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 16)
        swizzled_kernel[grid](TensorDescriptor.from_tensor(x, [16, 16]), *x.shape)
        return x

    plans = frontends.trace(run, parse_signature(ARGS, [*WHERE, "N % 4 == 0"])).plans
    assert not any(is_unusual(plan) or plan.halt for plan in plans)


def made_contiguous(x):
    if x.stride(-1) != 1:
        x = x.contiguous()
    return sum_rows(x, x.shape[1], x.stride(0))


def test_a_branch_that_ends_in_the_same_launch_needs_no_further_plan():
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 128)], key=["N"])(double_kernel)

    def run(x):
        x = x.contiguous() if x.stride(0) > 1 and x.stride(1) > 1 else x
        y = torch.empty_like(x)
        tuned[(x.shape[0],)](x, y, x.shape[1], *x.stride(), *y.stride())
        return y

    plans = frontends.trace(run, parse_signature(ARGS, WHERE)).plans
    assert not any(is_unusual(plan) or plan.halt for plan in plans)


def width_of_a_view(x):
    """`view` works out new strides, even for the same shape."""
    x = x.view(-1, x.shape[1])
    return sum_rows(x, x.shape[1] if x.shape[1] == 1 else x.stride(0), x.stride(0))


def width_of_a_function(x):
    x = x.neg()
    return sum_rows(x, x.stride(0), x.stride(0))


def torch_for_the_rest(x):
    return sum_rows(x, x.shape[1], x.stride(0)) if x.stride(1) == 1 else x.sum(1)


def own_offset(x):
    return sum_rows(x.as_strided(x.shape, x.stride(), x.storage_offset()), x.shape[1], x.shape[1])


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (double, doubled),
        (made_contiguous, row_sums),
        (width_of_a_view, row_sums),
        (width_of_a_function, lambda x: x.neg().sum(1)),
        (torch_for_the_rest, row_sums),
        (own_offset, row_sums),
    ],
)
def test_right_for_every_placement(function, reference):
    result = verify(function, reference)
    assert (result.level, ruled_out(result)) == ("PROVED", []), result.reason
    assert "stride" not in result.domain and "offset" not in result.domain


def raises(x):
    if x.storage_offset() or x.stride() != (x.shape[1], 1):
        raise ValueError("not packed")
    return double(x)


@triton.jit
def assuming_kernel(X, Y, N, row, BLOCK: tl.constexpr):
    tl.assume(row > 0)
    double_kernel(X, Y, N, row, 1, N, 1, BLOCK)


def assumes(x):
    y = x.new_empty(x.shape)
    assuming_kernel[(x.shape[0],)](x, y, x.shape[1], x.stride(0), BLOCK)
    return y


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (asserts, "assert x.stride(-1) == 1"),
        (raises, 'raise ValueError("not packed")'),
        (assumes, "tl.assume(row > 0)"),
    ],
)
def test_what_the_code_rules_out_is_listed(function, text):
    result = verify(function, doubled)
    assert (result.level, ruled_out(result)) == ("PROVED", [f"`{text}`"]), result.reason


def test_refusing_the_usual_strides_is_still_a_fault():
    (finding,) = verify(asserts, doubled, ["x=f32[M,N]:transposed"]).findings
    assert (finding.kind, finding.sizes) == ("CONTRACT", {"M": 2, "N": 1})


def width_from_stride(x):
    x = x.contiguous()
    return sum_rows(x, x.stride(0), x.stride(0))


def width_from_a_like(x):
    return sum_rows(x, torch.empty_like(x).stride(0), x.shape[1])


def width_from_a_transpose(x):
    return sum_rows(x, torch.ops.aten.sym_stride(x.clone().t(), 1), x.shape[1])


def branches_on_stride(x):
    return sum_rows(x, x.shape[1] - (x.stride(1) > 100), x.shape[1])


def branches_on_a_huge_stride(x):
    return sum_rows(x, x.shape[1] if x.stride(0) < 2**33 else 0, x.shape[1])


def divides_by_stride(x):
    return sum_rows(x, x.shape[1], x.shape[1] * x.stride(1) // x.stride(1))


def starts_at_zero(x):
    return sum_rows(torch.as_strided(x, x.shape, (x.shape[1], 1), storage_offset=0), x.shape[1], x.shape[1])


def branches_on_offset(x):
    return sum_rows(x, x.shape[1] if x[0].storage_offset() % 32 == 0 else 0, x.shape[1])


@pytest.mark.parametrize(
    ("function", "needs"),
    [
        (width_from_stride, "x.stride(0)"),
        (width_from_a_like, "x.stride(0)"),
        (width_from_a_transpose, "x.stride(0)"),
        (branches_on_stride, "x.stride(1)"),
        (branches_on_a_huge_stride, "x.stride(0)"),
        (divides_by_stride, "x.stride(1)"),
        (starts_at_zero, "x.storage_offset()"),
        (branches_on_offset, "x.storage_offset()"),
    ],
)
def test_the_witness_has_the_stride_or_offset_that_it_needs(function, needs):
    result = verify(function, row_sums)
    assert result.result == "FAILED", result.reason
    assert needs in result.findings[0].sizes and "stride" not in result.domain
    # torch itself calls that tensor contiguous, and it is aligned.
    sizes = {var(name): const(value) for name, value in result.findings[0].sizes.items()}
    shape, strides, offset = parse_signature(ARGS).tensors[0].placement(sizes)
    x = torch.empty(64).as_strided([n.data for n in shape], [n.data for n in strides], offset.data)
    assert x.is_contiguous() and x.data_ptr() % 16 == 0
    assert (x.stride(), x.storage_offset()) != ((x.shape[1], 1), 0)


@triton.jit
def rows_kernel(X, Y, row, BLOCK: tl.constexpr, HOW: tl.constexpr):
    pid, cols = tl.program_id(0), tl.arange(0, BLOCK)
    start = (pid + 1) * row - BLOCK if HOW == "end" else pid * row.to(tl.int64)
    tl.store(Y + pid * BLOCK + cols, 2 * tl.load(X + start + cols))


@pytest.mark.parametrize(("how", "kind"), [("end", "UNSAFE"), ("widened", "CONTRACT")])
def test_a_kernel_that_depends_on_the_stride(how, kind):
    def run(x):
        y = x.new_empty(x.shape)
        rows_kernel[(x.shape[0],)](x, y, x.stride(0), BLOCK, how)
        return y

    (finding,) = formalera.analyze(run, args=["x=f32[M,64]"], where=["M <= 512"], no_cache=True).findings
    assert (finding.kind, finding.sizes["M"]) == (kind, 1) and finding.sizes["x.stride(0)"] != 64


def test_a_fault_that_the_usual_strides_show_is_reported_with_them():
    result = verify(lambda x: sum_rows(x, x.stride(0) + 1, x.stride(0)), row_sums)
    assert [finding.sizes for finding in result.findings] == [{"M": 1, "N": 1}]


@pytest.mark.parametrize(
    ("width", "earlier"),
    [
        (
            lambda x, kept: 1 + (x.shape[1] - 1) * kept.setdefault(0, x.stride(1)),
            "x.stride(1)=16",  # Past 1 it reads out of bounds, and safety comes before values.
        ),
        (lambda x, kept: x.shape[1] * (kept.setdefault(0, x.stride(1) == 1) or x.shape[1] == 1), "x.stride(1)=0"),
        (lambda x, kept: x.shape[1] * (kept.setdefault(0, x.stride(1) == 1) <= (x.stride(1) == 1)), "M=1, N=1"),
    ],
)
def test_what_a_call_keeps_of_a_stride_is_used_with_other_strides(width, earlier):
    kept = {}
    result = verify(lambda x: sum_rows(x, width(x, kept), x.shape[1]), row_sums)
    assert result.result == "FAILED", result.reason
    assert any(str(finding.circumstances).endswith(earlier) for finding in result.findings)


def test_a_stride_that_is_kept_and_never_used_changes_nothing():
    kept = {}
    assert verify(lambda x: (kept.setdefault(0, x.stride()), double(x))[1], doubled).level == "PROVED"


@pytest.mark.parametrize(
    ("run", "result"),
    [
        (lambda x: double(x.resolve_neg() if x.is_neg() else x), "PASSED"),
        (lambda x: -double(x) if x.is_neg() else double(x), "UNKNOWN"),
        (lambda x: x if x.is_neg() else double(x), "FAILED"),
    ],
)
def test_a_negated_view_may_be_resolved(run, result):
    assert verify(run, doubled).result == result


def test_no_stride_is_free_where_no_size_is_one():
    assert verify(width_from_stride, row_sums, where=["2 <= M <= 512", "N <= 64"]).level == "PROVED"


@pytest.mark.parametrize("ask", [lambda x: x.dim_order() == (0, 1), lambda x: x.data_ptr() % 128 == 0])
def test_other_questions_about_the_storage_are_undecided(ask):
    assert verify(lambda x: double(x) if ask(x) else x, doubled).result == "UNKNOWN"


def convolved(normalise):
    def run(x, w):
        y = normalise(torch.conv2d(x, w))
        return double(y.as_strided((y.numel() // 4, 4), (4, 1))).view(y.shape)

    return run


def test_a_convolution_follows_the_stride_of_a_single_channel():
    args, reference = ["x=f32[2,1,3,3]", "w=f32[2,1,2,2]"], lambda x, w: 2 * torch.conv2d(x, w)
    assert verify(convolved(torch.Tensor.contiguous), reference, args, []).level == "PROVED"
    (finding,) = verify(convolved(lambda y: y), reference, args, []).findings
    assert finding.kind == "COUNTEREXAMPLE" and 1 in (finding.sizes["x.stride(1)"], finding.sizes["w.stride(1)"])


INHERITING = {
    "contiguous": lambda x: x.contiguous(),
    "empty_like": torch.empty_like,
    "cast": lambda x: x.half(),
    "view": lambda x: x.view(-1, x.shape[-1]),
    "reshape": lambda x: x.reshape(x.shape),
    "unsqueeze": lambda x: x.unsqueeze(1),
    "slice": lambda x: x[:, :, ::2],
    "expand": lambda x: x.expand(2, -1, -1, -1),
    "permute": lambda x: x.permute(2, 0, 1),
    "function": torch.exp,
    "scaled": lambda x: x * 2,
    "sum": lambda x: x + x,
    "softmax": lambda x: x.softmax(-1),
}


@triton.jit
def strides_kernel(Y, STRIDES):
    for d in tl.static_range(len(STRIDES)):
        tl.store(Y + d, STRIDES[d])


@pytest.mark.parametrize(("name", "shape"), [*zip(INHERITING, cycle([(3, 4, 1), (1, 3, 4), (3, 1, 4)]))])
def test_strides_are_inherited_as_in_torch(name, shape):
    def run(x):
        y = x.new_empty(4)
        strides_kernel[(1,)](y, INHERITING[name](x).stride())
        return y

    signature, dim = parse_signature([f"x=f32{list(shape)}"]), shape.index(1)
    usual, *others = frontends.trace(run, signature).plans
    for stride in 0, 1, 2, 5, 1000:
        point = {signature.tensors[0].free_stride(dim): stride}
        plan = next((plan for plan in others if evaluate(plan.region, point)), usual)
        traced = plan.steps[-1].variants[0].arguments[1]
        x = torch.empty_strided(shape, [stride if d == dim else s for d, s in enumerate(torch.empty(shape).stride())])
        assert tuple(n if isinstance(n, int) else evaluate(n, point) for n in traced) == INHERITING[name](x).stride()
