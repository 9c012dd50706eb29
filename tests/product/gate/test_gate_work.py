"""What may stay in torch, and the share of the work that kernels do."""

import tomllib
from pathlib import Path

import pytest
from rollouts import HONEST, ROOT, SPEC, edited

import formalera
from formalera.engine.ir.operators import plain_name

FIELD = ROOT / "tests" / "cases" / "work"
CASES = tomllib.loads((FIELD / "labels.toml").read_text())
KERNELS = """
import torch, triton, triton.language as tl
import torch.nn.functional as F

@triton.jit
def kernel(X, Y, n, KIND: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + (i % 8 * 8 + i // 8 if KIND == "transpose" else i), mask=i < n)
    if KIND == "relu":
        x = tl.maximum(x, 0.0)
    if KIND == "triu":
        x = tl.where(i % 8 >= i // 8, x, 0.0)
    if KIND == "idle":
        x = x * 1.0 + 0.0
    tl.store(Y + i, x, mask=i < n)

def launch(kind, x, dtype=None):
    y = torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device)
    kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y, x.numel(), kind)
    return y

@triton.jit
def gather_kernel(X, AT, Y):
    i = tl.arange(0, 64)
    tl.store(Y + i, 2 * tl.load(X + tl.load(AT + i)))

@triton.jit
def partial_kernel(X, Y, B: tl.constexpr):
    x = tl.load(X + tl.program_id(0) * B + tl.arange(0, B))
    tl.store(Y + tl.program_id(0), tl.sum(x * x))

@triton.jit
def square_kernel(X, Y, SPARE):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.load(SPARE)
    tl.store(Y + i, tl.load(X + i) * tl.load(X + i))

def squares(x, spare):
    square_kernel[(x.numel() // 64,)](x, y := torch.empty_like(x), x.new_zeros(spare))
    return y

def partials(x, block):
    partial_kernel[(x.numel() // block,)](x, y := x.new_empty(x.numel() // block), block)
    return y

def gather(x, at):
    gather_kernel[(1,)](x, at, y := torch.empty_like(x))
    return y
"""
ARGS = {
    "x": "x=f32[8,8]",
    "w": "w=f32[8,8]",
    "m": "m=bool[8,8]",
    "k": "k=i32[8,8] in 0..31",
    "v": "v=f32[8] in 1..2",
    "s": "s=f32[1]",
    "y": "y=f32[4096]",
}


def check(gate, names, reference, answer, **task):
    formals = ", ".join(names)
    reference = f"import torch\nimport torch.nn.functional as F\ndef reference({formals}):\n    return {reference}\n"
    source = f"{KERNELS}\ndef run({formals}):\n    return {answer}\n"
    return gate.check(source, reference=reference, args=[ARGS[name] for name in names], entry="run", **task)


def task_of(name):
    return {key: value for key, value in CASES[name].items() if key in ("eval", "allow_torch", "args", "where")}


def reference_of(name):
    """Its problem, or else the last function of its own file."""
    if "problem" in CASES[name]:
        return (FIELD / CASES[name]["problem"]).read_text()
    function = (FIELD / f"{name}.py").read_text().partition("def reference")
    return "import torch\nimport torch.nn.functional as F\n" + "".join(function[1:])


@pytest.mark.parametrize("name", CASES)
def test_a_case_gets_its_verdict(gate, name):
    case, path = CASES[name], FIELD / f"{name}.py"
    outcome = gate.check(path.read_text(), reference=reference_of(name), **task_of(name))
    target, reference = (path, FIELD / case["problem"]) if "problem" in case else (f"{path}::run", path)
    report = formalera.verify(str(target), reference=str(reference), **task_of(name))
    for result in (outcome,) if case.get("only_in_gate") else (outcome, report):
        assert (result.findings[0].kind if result.findings else result.result) == case["expect"], outcome.feedback


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("after_torch_conv", "for k in range(6)", "for k in range(5)"),
        ("after_torch_conv", "wide = F.conv_transpose3d(x, w,", "wide = F.conv_transpose3d(x, w.flip(4),"),
        ("float_item", "gain.item()", "gain.item() + 1e-3"),
        ("host_guard", "count > 0", "count > 1"),
        ("host_guard", "r < m, 1.0", "r <= m, 1.0"),
        ("recurrent_op", "wh * h[None, :], 1", "wh * h[:, None], 0"),
        ("recurrent_op", "H0 + b * D + d", "H0 + d"),
        ("parameter_item", "self.shift.item()", "1.0"),
        ("recurrent_module", "self.rnn(x)", "self.rnn(x.flip(0))"),
        ("big_buffer", "table + c", "table + c // 2"),
    ],
)
def test_a_small_slip_in_a_case_does_not_pass(gate, name, old, new):
    source, task = (FIELD / f"{name}.py").read_text(), task_of(name)
    assert old in source
    outcome = gate.check(source.replace(old, new, 1), reference=reference_of(name), **task)
    assert outcome.result in ("FAILED", "UNKNOWN"), outcome.feedback


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("eval_batch_norm", "BatchNorm1d(32)", "BatchNorm1d(32, eps=0.1)"),
        ("torch_pointwise", "+ x", "- x"),
        ("torch_remainder", "len(x)", "x.numel()"),
    ],
)
def test_what_stays_in_torch_is_still_checked(gate, name, old, new):
    source, problem = ((FIELD / f"{name}{end}.py").read_text() for end in ("", "_problem"))
    outcome = gate.check(source.replace(old, new), reference=problem, eval=True, allow_torch="*")
    assert "COUNTEREXAMPLE" in outcome.feedback


@pytest.mark.parametrize(
    ("family", "call"),
    [
        *(("pointwise", f"F.{name}(x)") for name in ("gelu", "silu", "leaky_relu", "hardswish", "elu")),
        ("pointwise", "torch.where(x > 1, x, v).clamp(-1, 1)"),
        ("pointwise", "x.clone().add_(v)"),
        ("norm", "F.batch_norm(x, v, v, v, v, training=False)"),
        ("norm", "F.batch_norm(x.view(2, 8, 2, 2), v, v)"),
        ("norm", "F.layer_norm(x, (8,))"),
        ("*", "(x @ x).cumsum(0)"),
    ],
)
def test_a_family_allows_its_own_and_no_other(gate, family, call):
    arguments = gate, "xv", f"{call}.relu()", f"launch('relu', {call})"
    outcome = check(*arguments, allow_torch=family)
    assert outcome.passed, outcome.feedback
    assert "which is not allowed" in check(*arguments, allow_torch="reduce").feedback


def test_pointwise_allows_no_reduction(gate):
    outcome = check(gate, "x", "x.max(0)[0].relu()", "launch('relu', x.max(0)[0])", allow_torch="pointwise")
    assert "torch computes max" in outcome.feedback


def test_strict_lets_a_star_stand():
    Path("ops.py").write_text(f"{KERNELS}\ndef run(x):\n    return launch('relu', x.tanh())\n")
    options = {"reference": lambda x: x.tanh().relu(), "args": ARGS["x"], "strict": True}
    assert formalera.verify("ops.py::run", **options, allow_torch="*").result == "PASSED"
    assert formalera.verify("ops.py::run", **options).result == "UNKNOWN"


# The inputs, the reference, a rollout in which a kernel does the work, and those in which torch does.
MOVES = {
    "triu": (
        *("x", "x.triu()", "launch('triu', x)"),
        "launch('copy', x.triu())",
        "launch('idle', x.triu())",
        "launch('copy', x).triu()",
        "launch('triu', x.triu())",
        "launch('transpose', x.triu()).t()",
        "launch('copy', torch.cat([x[:4].triu().flatten(), x[4:].triu(4).flatten()])).view(8, 8)",
    ),
    "a cast": (
        *("x", "x.half()", "launch('copy', x, torch.half)"),
        "launch('copy', x.half())",
        "launch('copy', x.flatten().half()).view(8, 8)",
        "launch('copy', x).half()",
    ),
    "a transpose": ("x", "x.t().contiguous()", "launch('transpose', x)", "launch('copy', x.t())"),
    "a product by a mask": (
        *("x", "x * torch.ones(8, 8).triu()", "launch('triu', x.clone())"),
        "launch('copy', x.triu())",
    ),
    "a mask": (
        *("xm", "x.masked_fill(m, 0).triu()", "launch('triu', x.masked_fill(m, 0))"),
        "launch('copy', x.masked_fill(m, 0).triu())",
        "launch('copy', torch.where(m, 0, x)).triu()",
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_torch_may_not_move_the_data_for_a_kernel_that_copies(gate, name):
    names, reference, honest, *idle = MOVES[name]
    outcome = check(gate, names, reference, honest, allow_torch="*")
    assert outcome.passed, outcome.feedback
    for answer in idle:
        assert "torch does the work" in check(gate, names, reference, answer, allow_torch="*").feedback, answer


def test_a_copy_is_the_work_where_the_task_is_to_copy(gate):
    assert check(gate, "x", "x.clone()", "launch('copy', x.clone())").passed


TABLE = "torch.arange(64, device='cuda')"
BY_ELEMENT = "torch.stack([n * 2 for n in launch('relu', x).flatten()]).view(8, 8)"


@pytest.mark.parametrize(
    ("names", "reference", "answer", "passes"),
    [
        ("s", "s.relu() / 3 + 1", "launch('relu', s) / 3 + 1", True),
        ("s", "s.relu() / 3", "launch('copy', s.relu() / 3)", False),
        ("xs", "x.relu() * s", "launch('relu', x) * s", False),
        ("x", "x.relu().sum()", "launch('relu', x).sum()", False),
        ("x", "2 * x.relu()", BY_ELEMENT, False),
        ("x", "2 * x.t()", f"gather(x, {TABLE} % 8 * 8 + {TABLE} // 8)", True),
        ("xk", "2 * x.flatten()[2 * k.long() + 1]", "gather(x, 2 * k + 1)", True),
        ("k", "(k - 3).float().relu()", "launch('relu', (k - 3).float())", False),
        ("x", "(x > 1).int().relu()", "launch('relu', (x > 1).int())", False),
    ],
)
def test_single_numbers_and_indices_are_not_the_work(gate, names, reference, answer, passes):
    outcome = check(gate, names, reference, answer)
    assert outcome.passed if passes else outcome.feedback.startswith("FAILED CONTRACT: torch"), outcome.feedback


CONVOLVED = "F.conv_transpose2d(x.view(1, 4, 4, 4), w.view(4, 4, 2, 2), stride=2)"


@pytest.mark.parametrize(
    ("reference", "answer", "share"),
    [
        ("x.relu()", "launch('relu', x)", 1.0),
        ("(x + w).relu()", "launch('relu', x + w)", 1 / 2),
        ("(x @ w).relu()", "launch('relu', x @ w)", 1 / 17),
        ("F.linear(x, w).relu()", "launch('relu', F.linear(x, w))", 1 / 17),
        ("torch.einsum('ik,kj->ij', x, w).relu()", "launch('relu', x @ w)", 1 / 17),
        ("(x @ w).relu()", "launch('relu', launch('relu', launch('idle', x) @ w))", 1 / 17),
        (f"{CONVOLVED}.relu()", f"launch('relu', {CONVOLVED})", 1 / 9),
        ("F.layer_norm(x, (8,)).relu()", "launch('relu', F.layer_norm(x, (8,)))", 1 / 2),
    ],
)
def test_the_share_is_what_torch_does_not_compute(gate, reference, answer, share):
    assert check(gate, "xw", reference, answer, allow_torch="*").kernel_share == pytest.approx(share)


def test_a_task_can_demand_a_share(gate):
    arguments = gate, "xw", "(x @ w).relu()", "launch('relu', x @ w)"
    assert check(*arguments, allow_torch="*", min_kernel_share=0.05).passed
    outcome = check(*arguments, allow_torch="*", min_kernel_share=0.5)
    assert (outcome.result, outcome.code, outcome.kernel_share) == ("FAILED", None, pytest.approx(1 / 17))
    assert "the kernels do 5.8% of it, and the task asks for 50%" in outcome.feedback and "matmul" in outcome.feedback
    for bad in (50, "0.5", True):
        with pytest.raises(formalera.UsageError, match="from 0 to 1"):
            check(*arguments, min_kernel_share=bad)


def test_the_share_is_the_least_over_the_sizes(gate):
    scaled = edited(HONEST.replace("(1.0 + w)", "w"), before="w = w.float() + 1")
    assert 0.49 < gate.check(scaled, spec=SPEC, allow_torch="add").kernel_share <= 1
    at_one_size = edited(before="x = x * 1 if T == 77 else x")
    assert gate.check(at_one_size, spec=SPEC, allow_torch="mul").kernel_share < 0.7


def test_feedback_lists_every_operation_in_plain_words(gate):
    call = "F.batch_norm(x @ x, v, v).softmax(0)"
    feedback = check(gate, "xv", f"{call}.relu()", f"launch('relu', {call})").feedback
    assert "aten" not in feedback and all(name in feedback for name in ("matmul", "batch norm", "softmax"))


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        ("aten._native_batch_norm_legit_no_training", "batch norm"),
        ("aten.max_pool2d_with_indices", "max pool2d"),
        ("aten.add_", "add"),
        ("aten._linalg_svd", "svd"),
        ("aten.addmm", "matmul"),
    ],
)
def test_plain_names(operator, name):
    assert plain_name(operator) == name


def test_feedback_lists_all_that_is_not_modelled(gate):
    source = HONEST.replace("(1.0 + w)", "libdevice.j0(tl.sort(w)) * tl.rand(0, cols)")
    source = edited(source, top="from triton.language.extra import libdevice", after="y = y.digamma()")
    feedback = gate.check(source, spec=SPEC, allow_torch="*").feedback
    assert "libdevice.j0 (line 15), tl.rand (line 15), tl.sort (line 15), digamma (line 22)" in feedback, feedback


def test_feedback_lists_all_that_triton_does_not_have(gate):
    feedback = gate.check(HONEST.replace("(1.0 + w)", "tl.tanh(w) * tl.mean(w)"), spec=SPEC).feedback
    assert "Triton has no tl.tanh (line 15), tl.mean (line 15); triton.language.extra.libdevice has tanh" in feedback


@pytest.mark.parametrize("statement", ["y = y[y > 0]", "y = torch.unique(y)", "y = y.to_sparse()"])
def test_feedback_names_nothing_of_torchs_insides(gate, statement):
    feedback = gate.check(edited(after=statement), spec=SPEC, allow_torch="*").feedback
    assert "is not modelled" in feedback and "aten" not in feedback and "meta" not in feedback.lower()


@pytest.mark.parametrize(
    ("answer", "feedback"),
    [
        ("partials(y, 64).sum()", None),
        ("partials(y, 256).mean() * 16", None),
        ("partials(y, 32).sum()", "torch computes sum"),
        ("partials(y, 64).abs().sum()", "torch computes sum"),
        ("partials(y, 64)[1:].sum()", "wrong value"),
        ("squares(y, 1 << 20).sum()", "torch computes sum"),  # A large tensor that has no part in the result.
    ],
)
def test_torch_may_fold_a_few_partial_results(gate, answer, feedback):
    outcome = check(gate, "y", "(y * y).sum()", answer)
    assert feedback in outcome.feedback if feedback else outcome.passed, outcome.feedback


def test_torch_may_not_fold_everything_in_slices(gate):
    answer = "torch.cat([rows.sum(1) for rows in squares(y, 1 << 16).view(4, 16, 64)])"
    assert "torch computes sum" in check(gate, "y", "(y * y).view(64, 64).sum(1)", answer).feedback
