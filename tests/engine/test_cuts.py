"""Proofs that are cut at the values which a wrapper shares with its reference."""

import re

import pytest

import formalera
from formalera import frontends
from formalera.engine import judge

KERNELS = """
import torch, triton, triton.language as tl
import torch.nn.functional as F
from torch import nn

@triton.jit
def map_kernel(X, Y, n, KIND: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i + (KIND == "stray"), mask=i < n)
    if KIND == "relu" or KIND == "stray" or KIND == "short":
        x = tl.maximum(x, 0.0)
    if KIND == "capped":
        x = tl.minimum(tl.maximum(x, 0.0), 1e7)
    if KIND == "half":
        x = tl.maximum(x, 0.0).to(tl.float16)
    if KIND == "lossy":
        x = tl.maximum((x + 1000.0) - 1000.0, 0.0)
    if KIND == "double":
        x = 2 * x
    if KIND == "sigmoid":
        x = tl.sigmoid(x)
    if KIND == "self":
        x = 2 * x + (x - x)
    if KIND == "expm1":
        x = tl.exp(x) - 1
    if KIND == "third":
        x = x * (1 / 3)
    tl.store(Y + i, x, mask=i < n - (KIND == "short"))

def apply(kind, x):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    map_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y, x.numel(), kind)
    return y

def unpacked(kind, x):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    map_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), kind)
    return y

@triton.autotune([triton.Config({"K": 4}), triton.Config({"K": 8})], key=[])
@triton.jit
def dense_kernel(X, W, B, Y, SLIP: tl.constexpr, K: tl.constexpr):
    row, n = tl.program_id(0), tl.arange(0, 16)
    total = tl.load(B + n)
    for start in range(0, 16 - (SLIP == K) * K, K):
        k = start + tl.arange(0, K)
        total += tl.sum(tl.load(W + n[:, None] * 16 + k) * tl.load(X + row * 16 + k)[None, :], 1)
    tl.store(Y + row * 16 + n, tl.maximum(total, 0.0))

@triton.jit
def dot_kernel(X, W, B, Y):
    i = tl.arange(0, 16)
    at = i[:, None] * 16 + i
    tl.store(Y + at, tl.dot(tl.load(X + at), tl.trans(tl.load(W + at))) + tl.load(B + i))

def dotted(x, layer):
    dot_kernel[(1,)](x, layer.weight, layer.bias, y := torch.empty_like(x))
    return y

def dense(x, layer, slip=0):
    dense_kernel[(len(x),)](x, layer.weight, layer.bias, y := torch.empty_like(x), slip)
    return y
"""
ARGS = {
    "x": "x=f32[2,4,6,6]",
    "w": "w=f32[4,4,3,3]",
    "u": "u=f32[4,4,3,3]",
    "a": "a=f32[8,8]",
    "b": "b=f32[8,8]",
    "m": "m=f32[8,8] in -inf..0",
    "n": "n=f32[8,8] in -1e30..0",
    "h": "h=f16[8,8]",
    "s": "s=f32[T,8]",
}
MODULE = """
class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x):
        {forward}
"""
INPUTS = "\ndef get_inputs():\n    return [torch.rand({})]\n\ndef get_init_inputs():\n    return []\n"
IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def texts(names, reference, answer):
    formals = ", ".join(names)
    return f"{KERNELS}\ndef run({formals}):\n    return {answer}\n", (
        f"{IMPORTS}def reference({formals}):\n    return {reference}\n"
    )


def check(gate, names, reference, answer, **task):
    source, reference = texts(names, reference, answer)
    task = {"args": [ARGS[name] for name in names], "entry": "run", "allow_torch": "*", **task}
    return gate.check(source, reference=reference, **task)


def check_module(gate, init, shape, reference, answer, own=None, **task):
    problem = IMPORTS + MODULE.format(name="Model", init=init, forward=reference) + INPUTS.format(shape)
    source = KERNELS + MODULE.format(name="ModelNew", init=own or init, forward=answer)
    return gate.check(source, reference=problem, **{"eval": True, "allow_torch": "*", **task})


@pytest.fixture
def by_cuts(tmp_path, monkeypatch):
    """The verdict with no proof of the whole formula to fall back on."""
    monkeypatch.setattr(judge, "_judge", lambda *args, **options: judge.Verdict("UNKNOWN", reason="uncut"))

    def verdict(names, reference, answer, **options):
        for name, text in zip(("kernels.py", "reference.py"), texts(names, reference, answer), strict=True):
            (tmp_path / name).write_text(text)
        run, wanted = (frontends.load_module(tmp_path / f"{name}.py") for name in ("kernels", "reference"))
        args = [ARGS[name] for name in names]
        return formalera.verify(run.run, reference=wanted.reference, args=args, no_cache=True, **options).result

    return verdict


MASKED = "a.masked_fill(torch.ones_like(a).triu(1) == 1, {}torch.inf).exp()"
CONV, AROUND = "F.conv2d(x, w).relu()", "F.conv2d(F.conv2d(x, w).relu(), u)"


@pytest.mark.parametrize(
    ("names", "reference", "answer"),
    [
        ("xw", CONV, "apply('relu', F.conv2d(x, w))"),
        ("xw", "F.conv2d(x.relu(), w)", "F.conv2d(apply('relu', x), w)"),
        ("xwu", AROUND, "F.conv2d(apply('relu', F.conv2d(x, w)), u)"),
        ("xw", "F.group_norm(F.conv2d(x, w).sigmoid(), 2)", "F.group_norm(apply('sigmoid', F.conv2d(x, w)), 2)"),
        ("ab", "(a @ b.t()).relu()", "apply('relu', a @ b.t().contiguous())"),
        ("ab", f"2 * ({MASKED.format('-')} @ b)", f"apply('double', {MASKED.format('-')} @ b)"),
        ("am", "2 * (a + m).softmax(1)", "apply('double', (a + m).softmax(1))"),
        ("a", "2 * torch.linalg.svd(a)[0]", "apply('double', torch.linalg.svd(a)[0])"),
        ("s", "s.sort(1)[0].relu()", "apply('relu', s.sort(1)[0])"),
        ("x", "F.adaptive_max_pool2d(x.relu(), 4)", "F.adaptive_max_pool2d(apply('relu', x), 4)"),
    ],
)
def test_a_shared_call_is_not_looked_into(by_cuts, names, reference, answer):
    assert by_cuts(names, reference, answer, where="T <= 64" if "s" in names else ()) == "PASSED"


WRONG = [
    ("xw", CONV, "apply('double', F.conv2d(x, w))"),
    ("xw", CONV, "apply('relu', F.conv2d(x, w.flip(2)))"),
    ("xw", CONV, "apply('relu', F.conv2d(x, w.transpose(0, 1)))"),
    ("xw", CONV, "apply('relu', F.conv2d(x, w, padding=1, dilation=1)[..., :4, :4])"),
    ("xw", CONV, "apply('relu', F.conv2d(x, w).mul_(2))"),
    ("xw", CONV, "apply('relu', F.conv2d(x.half().float(), w.bfloat16().float()))"),
    ("xw", CONV, "apply('short', F.conv2d(x, w))"),
    ("xw", CONV, "apply('stray', F.conv2d(x, w))"),
    ("xw", CONV, "apply('half', F.conv2d(x, w))"),
    ("xw", CONV, "unpacked('relu', F.conv2d(x.contiguous(memory_format=torch.channels_last), w))"),
    ("xwu", AROUND, "F.conv2d(apply('double', F.conv2d(x, w)), u)"),
    ("xwu", AROUND, "F.conv2d(apply('relu', F.conv2d(x, u)), w)"),
    ("xwu", AROUND, "F.conv2d(apply('short', F.conv2d(x, w)), u)"),
    ("xw", "F.layer_norm(x.relu(), [6])", "F.layer_norm(apply('relu', x), [6], eps=0.1)"),
    ("ab", "a.relu() @ b", "apply('lossy', a) @ b"),
    ("ab", "(a @ b).relu()", "apply('capped', a @ b)"),  # A product's range is not an input's.
    ("ab", "a @ b * 1", "apply('copy', a @ b)"),
]
MASKED = "F.max_pool1d(a.masked_fill(b > 0, -1e30), 2)"
SCALED = "F.max_pool1d(a + (b > 0) * -1e15 * 1e15, 2)"
PATCHED = "F.max_pool1d(a + ((m := torch.ones_like(a))[:, :2].zero_(), m)[1] * -1e30, 2)"
UNFIT = [
    ("ab", "(a.log() @ b).nan_to_num() * 2", "apply('double', a.log() @ b)"),  # A NaN, which the reference removes.
    ("am", "2 * F.max_pool1d(a + m, 2)", "apply('self', F.max_pool1d(a + m, 2))"),  # -inf less -inf.
    ("ab", f"2 * ({MASKED.format('')} @ b)", f"apply('self', {MASKED.format('')} @ b)"),
    ("h", "2 * (h @ h).clamp(-65504, 65504)", "apply('double', h @ h)"),  # An overflow, which the reference removes.
    ("h", "2 * torch.where((y := h @ h).isinf(), 0.0, y)", "apply('double', h @ h)"),
    ("a", "2 * F.max_pool1d(a.exp(), 2).clamp(max=1e30)", "apply('double', F.max_pool1d(a.exp(), 2))"),
    ("ab", f"2 * {MASKED}", f"apply('double', {MASKED}.clamp(min=-1e20))"),
    ("ab", f"2 * {SCALED}", f"apply('double', {SCALED}.clamp(min=-1e20))"),
    ("a", f"2 * {PATCHED}", f"apply('double', {PATCHED}.clamp(min=-1e20))"),
    ("an", "2 * F.max_pool1d(a + n, 2)", "apply('double', F.max_pool1d(a + n, 2).clamp(min=-1e20))"),
    ("ab", "1 / (a.expm1() @ b)", "1 / (apply('expm1', a) @ b)"),  # The quotient magnifies an absolute error.
    ("a", "F.max_pool1d(a / 3, 2).floor()", "F.max_pool1d(apply('third', a), 2).floor()"),
    ("a", "torch.linalg.svd(a / 3)[0]", "torch.linalg.svd(apply('third', a))[0]"),
    ("a", "2 * torch.linalg.svd(a)[0]", "apply('double', torch.linalg.svd(a)[2])"),
    ("a", "2 * torch.linalg.svd(a)[0]", "apply('double', torch.linalg.svd(a.t())[0])"),
    ("a", "2 * a.sort(1)[0]", "apply('double', a.sort(1, descending=True)[0])"),
    ("a", "2 * a.sort(1)[0]", "apply('double', a.sort(dim=1, descending=a.requires_grad)[0].detach())"),
    ("a", "2 * a.sort(1)[0]", "apply('double', a.sort(int(not torch.are_deterministic_algorithms_enabled()))[0])"),
    ("ab", "2 * (torch.rand_like(a) @ b)", "apply('double', torch.rand_like(a) @ b)"),
]


@pytest.mark.parametrize(("names", "reference", "answer"), WRONG + UNFIT)
def test_no_cut_passes_a_difference(by_cuts, names, reference, answer):
    assert by_cuts(names, reference, answer) != "PASSED"


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(("names", "reference", "answer"), WRONG)
def test_a_difference_on_either_side_of_a_cut_has_a_witness(gate, names, reference, answer):
    outcome = check(gate, names, reference, answer)
    assert outcome.result == "FAILED", outcome.feedback


def test_a_tolerance_does_not_add_up_over_cuts(by_cuts):
    reference, answer = "F.gelu(a) @ b", "apply('double', F.gelu(a, approximate='tanh') / 2) @ b"
    assert by_cuts("ab", reference, answer, tolerance=1e-3) != "PASSED"


def test_tf32_is_no_part_of_the_same_call_unless_it_is_allowed(gate):
    source, reference = texts("ab", "(a @ b).relu()", "apply('relu', a @ b)")
    source += "\ntorch.backends.cuda.matmul.allow_tf32 = True\n"
    task = {"reference": reference, "args": [ARGS["a"], ARGS["b"]], "entry": "run", "allow_torch": "*"}
    assert [gate.check(source, allow_tf32=allowed, **task).passed for allowed in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("answer", "passes"),
    [
        ("F.dropout(apply('relu', F.dropout(a, 0.25)))", True),
        ("F.dropout(apply('relu', F.dropout(a, 0.5)))", False),
        ("F.dropout(apply('double', F.dropout(a, 0.25)))", False),
        ("F.dropout(apply('relu', F.dropout(a.t().contiguous().t(), 0.25)))", False),
        ("(F.dropout(a, 0.25), F.dropout(apply('relu', F.dropout(a, 0.25))))[1]", False),
        ("(torch.rand_like(a), F.dropout(apply('relu', F.dropout(a, 0.25))))[1]", False),
        ("(torch.manual_seed(0), F.dropout(apply('relu', F.dropout(a, 0.25))))[1]", False),
        ("(torch.cuda.manual_seed(0), F.dropout(apply('relu', F.dropout(a, 0.25))))[1]", False),
    ],
)
def test_dropout_is_the_same_call_only_with_the_same_draws(gate, answer, passes):
    outcome = check(gate, "a", "F.dropout(F.dropout(a, 0.25).relu())", answer)
    assert outcome.passed == passes, outcome.feedback
    assert any("one state of the random" in text for text in outcome.assumptions) == passes


RECURRENT = "self.rnn = nn.{}(8, 8, 2, batch_first=True, bidirectional=True)"


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_needs_no_model(gate, kind):
    def outcome(answer, **task):
        return check_module(gate, RECURRENT.format(kind), "2, 5, 8", "return self.rnn(x)[0].relu()", answer, **task)

    right = outcome("return apply('relu', self.rnn(x)[0])")
    assert right.passed and 0 < right.kernel_share < 0.02, right.feedback
    assert not outcome("return unpacked('relu', self.rnn(x)[0])").passed  # Time is outermost in memory.
    assert not outcome("return apply('relu', self.rnn(x.flip(1))[0])").passed
    assert "not allowed" in outcome("return apply('relu', self.rnn(x)[0])", allow_torch="conv").feedback


@pytest.mark.parametrize(("start", "passes"), [("zeros", True), ("ones", False)])
def test_a_large_state_may_be_filled_on_the_host(gate, start, passes):
    forward = "return {}(self.rnn(x, torch.{}(2, 32, 8).to(x.device))[0])"
    sides = forward.format("torch.relu", "zeros"), forward.format("(lambda y: apply('relu', y))", start)
    assert check_module(gate, "self.rnn = nn.GRU(8, 8, 2)", "5, 32, 8", *sides).passed == passes


def test_one_recurrent_layer_can_be_replayed(gate):
    parts = "self.rnn = nn.GRU(8, 8)", "5, 2, 8", "return self.rnn(x)[0].relu()"
    assert check_module(gate, *parts, "return apply('relu', self.rnn(x)[0])").passed
    assert check_module(gate, *parts, "return apply('double', self.rnn(x)[0])").result == "FAILED"
    assert check_module(gate, *parts, "return apply('relu', self.rnn(x.flip(0))[0])").result == "FAILED"


def test_a_shared_call_must_start_with_the_problems_weights(gate):
    init, forward = RECURRENT.format("LSTM"), "return apply('relu', self.rnn(x)[0])"
    parts = init, "2, 5, 8", "return self.rnn(x)[0].relu()", forward, f"torch.rand(3); {init}"
    assert "start with Model's values" in check_module(gate, *parts).feedback
    assert check_module(gate, *parts, copy_weights=True).passed


def test_a_random_tensor_that_only_the_solution_has_earns_nothing(gate):
    def outcome(forward):
        return check_module(gate, "pass", "2, 4", "return x.relu()", forward, "self.w = torch.randn(2, 4).cuda()")

    assert outcome("return apply('relu', x)").passed
    assert "random values are not modelled" in outcome("return apply('relu', x + self.w)").feedback


def test_a_name_stands_for_a_shared_call_in_the_formulas(gate):
    parts = RECURRENT.format("LSTM"), "2, 5, 8", "return self.rnn(x)[0].relu()", "return apply('third', self.rnn(x)[0])"
    assert re.search(
        r"reference: output\[i, j, k\] = max\(lstm_\d+\[i, j, k\], 0\)", check_module(gate, *parts).feedback
    )


def test_a_kernel_that_ignores_a_recurrent_layer_is_no_error(gate):
    parts = "self.rnn = nn.LSTM(2, 2)", "2, 1, 2", "return self.rnn(x)[0].relu()", "return apply('relu', x)"
    assert check_module(gate, *parts).result == "FAILED"


TURNED = "own = nn.Linear(4, 8, bias=False); self.w = nn.Parameter(own.weight.detach().t().contiguous())"


@pytest.mark.parametrize(
    ("own", "copy_weights", "said"),
    [
        (TURNED, False, "PASSED"),
        (TURNED, True, "PASSED"),
        (f"torch.rand(1); {TURNED}", True, "does not start with Model's values"),
        (TURNED.replace("t().contiguous()", "reshape(4, 8)"), False, "does not start with Model's values"),
        ("self.fc = nn.Linear(8, 4, bias=False)", True, "cannot load Model's state_dict"),
    ],
)
def test_a_weight_may_be_stored_transposed(gate, own, copy_weights, said):
    parts = (
        "self.fc = nn.Linear(4, 8, bias=False)",
        "2, 4",
        "return self.fc(x).relu()",
        "return apply('relu', x @ self.w)",
    )
    assert said in check_module(gate, *parts, own, copy_weights=copy_weights).feedback


BLOCKS = (
    "self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)) for _ in range(10))"
)
THROUGH = "for n, block in enumerate(self.blocks):\n            x = x + {}\n        return x"


@pytest.mark.parametrize(
    ("kind", "training", "result"),
    [
        ("'relu'", False, "PASSED"),
        ("'relu'", True, "PASSED"),
        ("'relu' if n != 4 else 'double'", False, "UNKNOWN"),
        ("'relu' if n != 4 else 'stray'", False, "FAILED"),
    ],
)
def test_a_network_is_proved_between_its_torch_layers(gate, kind, training, result):
    reference, answer = THROUGH.format("block(x).relu()"), THROUGH.format(f"apply({kind}, block(x))")
    outcome = check_module(gate, BLOCKS, "2, 4, 6, 6", reference, answer, eval=not training)
    assert outcome.result == result, outcome.feedback


LAYERS = "self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(14))"
CHAIN = "for n, layer in enumerate(self.layers):\n            x = {}\n        return x"


@pytest.mark.parametrize(("kind", "passes"), [("relu", True), ("capped", False)])
def test_only_the_claim_in_floats_is_for_moderate_values_between_layers(gate, kind, passes):
    reference, answer = "F.gelu(layer(x)).relu()", f"apply('{kind}', F.gelu(dotted(x, layer)))"
    outcome = check_module(gate, LAYERS, "16, 16", CHAIN.format(reference), CHAIN.format(answer), allow_tf32=True)
    assert outcome.passed == passes, outcome.feedback
    assert not passes or "hands to the next under 1e6" in outcome.envelope


@pytest.mark.parametrize(("slip", "passes"), [("0", True), ("8 * (n == 6)", False), ("4 * (n == 13)", False)])
def test_a_network_of_kernels_is_proved_layer_by_layer_in_every_config(gate, slip, passes):
    outcome = check_module(
        gate, LAYERS, "4, 16", CHAIN.format("layer(x).relu()"), CHAIN.format(f"dense(x, layer, {slip})")
    )
    assert outcome.passed == passes, outcome.feedback
    assert passes or "call by call" in outcome.feedback


LEAVES_AN_INDEX = """
@triton.autotune([triton.Config({"K": 4}), triton.Config({"K": 8})], key=[])
@triton.jit
def first_kernel(X, Y, AT, SLIP: tl.constexpr, K: tl.constexpr):
    tl.store(Y + tl.arange(0, 64), 2 * tl.load(X + tl.arange(0, 64)))
    tl.store(AT, 64 * (SLIP == K))

@triton.jit
def unused_kernel(AT, OUT):
    tl.store(OUT + tl.load(AT), 1.0)

def doubled(a, slip):
    first_kernel[(1,)](a, y := torch.empty_like(a), at := a.new_empty(1, dtype=torch.int32), slip)
    unused_kernel[(1,)](at, a.new_empty(1))
    return y
"""


@pytest.mark.parametrize(("slip", "passes"), [(0, True), (4, False), (8, False)])
def test_a_launch_that_no_result_needs_follows_every_config(gate, slip, passes):
    source, reference = texts("a", "(2 * a).sort(1)[0]", f"doubled(a, {slip}).sort(1)[0]")
    outcome = gate.check(source + LEAVES_AN_INDEX, reference=reference, args=[ARGS["a"]], entry="run", allow_torch="*")
    assert outcome.passed == passes, outcome.feedback


def test_a_method_for_the_cpu_alone_raises(gate):
    assert "only on a tensor on the CPU" in check(gate, "a", "2 * a", "apply('double', a).apply_(abs)").feedback


@pytest.mark.parametrize("value", ["a.exp() @ b", "F.max_pool1d((b > 0) * -1e15 * 1e15 + a, 2)"])
def test_a_reference_that_is_not_cut_for_its_extremes_is_still_judged(gate, value):
    outcome = check(gate, "ab", f"2 * ({value}).nan_to_num().clamp(min=-1e20)", f"apply('double', {value})")
    assert outcome.result == "FAILED", outcome.feedback


NORMS = """
@triton.jit
def norm_kernel(X, Y, n, ONE_PASS: tl.constexpr):
    row, total, squares = tl.program_id(0) * n + tl.arange(0, 1024), 0.0, 0.0
    for start in range(0, n, 1024):
        total += tl.sum(tl.load(X + row + start))
    mean = total / n
    for start in range(0, n, 1024):
        x = tl.load(X + row + start) - (0.0 if ONE_PASS else mean)
        squares += tl.sum(x * x)
    variance = tl.maximum(squares / n - mean * mean, 0.0) if ONE_PASS else squares / n
    for start in range(0, n, 1024):
        tl.store(Y + row + start, (tl.load(X + row + start) - mean) * tl.rsqrt(variance + 1e-5))

def norm(x, n, one_pass):
    norm_kernel[(x.numel() // n,)](x, y := torch.empty_like(x), n, one_pass)
    return y

@triton.jit
def wide_kernel(X, W, B, Y, n, BIASED: tl.constexpr):
    i, total = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    rows, columns = tl.program_id(0) * 32 + i[:, None], tl.program_id(1) * 32 + i[None, :]
    for start in range(0, n, 32):
        total += tl.dot(tl.load(X + rows * n + start + i), tl.load(W + columns * n + start + i[:, None]))
    tl.store(Y + rows * n + columns, total + tl.load(B + columns) if BIASED else total)

def wide(x, layer, biased=True):
    (m, n), y = x.shape, torch.empty_like(x)
    wide_kernel[(m // 32, n // 32)](x, layer.weight, layer.bias, y, n, biased)
    return y
"""
WIDE = "self.fc = nn.Linear(16384, 16384)", "128, 16384", "F.layer_norm(self.fc(x), [16384])"
UPSAMPLED = "self.up = nn.ConvTranspose2d(64, 64, 4, 2, 1)", "16, 64, 64, 64", "F.instance_norm(self.up(x))"


def check_norm(gate, problem, answer, own=""):
    init, shape, reference = problem
    reference = IMPORTS + MODULE.format(name="Model", init=init, forward=f"return {reference}") + INPUTS.format(shape)
    source = KERNELS + NORMS + MODULE.format(name="ModelNew", init=init + own, forward=answer)
    return gate.check(source, reference=reference, eval=True, allow_torch="*", allow_tf32=True, copy_weights=True)


@pytest.mark.parametrize(
    ("problem", "answer"), [(WIDE, "norm(wide(x, self.fc), 16384, {})"), (UPSAMPLED, "norm(self.up(x), 16384, {})")]
)
def test_a_loss_after_a_layer_too_large_to_replay_has_a_witness(gate, problem, answer):
    assert check_norm(gate, problem, "return " + answer.format(False)).passed
    assert check_norm(gate, problem, "return " + answer.format(True)).feedback.startswith("FAILED PRECISION")


def test_a_weight_that_is_never_read_is_a_fault_only_if_it_matters(gate):
    outcome = check_norm(gate, WIDE, "return norm(wide(x, self.fc, False), 16384, False)")
    assert outcome.result == "FAILED" and "fc.bias is never read" in outcome.feedback
    cancelled = (*WIDE[:2], "(y := self.fc(x)) - y.mean(0)")
    assert check_norm(gate, cancelled, "return (y := wide(x, self.fc, False)) - y.mean(0)").result != "FAILED"


def test_a_copy_that_the_constructor_made_may_stand_for_a_weight(gate):
    own = "; self.register_buffer('copy', self.fc.weight.detach() * 1)"
    problem = "self.fc = nn.Linear(256, 256)", "128, 256", "self.fc(x).relu()"
    assert (
        check_norm(gate, problem, "return apply('relu', F.linear(x, self.copy, self.fc.bias))", own).result != "FAILED"
    )


def test_dtypes_that_differ_only_since_autocast_is_not_applied_are_no_fault(gate):
    problem = "self.fc = nn.Linear(32, 32); self.to_32 = nn.Linear(32, 32)", "32, 32", "self.fc(self.to_32(x))"
    launch = "wide_kernel[(1, 1)](h, self.fc.weight.to(h.dtype), self.fc.bias, y := x.clone(), 32, True)"
    assert check_norm(gate, problem, f"h = self.to_32(x); {launch}; return y").result != "FAILED"
