"""Every rule's float form, run in float32, beside torch on inputs at the edges of float32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from beside_torch import lowered

from formalera.api.importer import Importer, surroundings
from formalera.domains.core.dtypes import BF16, TF32
from formalera.domains.terms import TermOp
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.frontends import Tf32
from formalera.frontends.pytorch.aten import RULES

aten, INF = torch.ops.aten, float("inf")
SIZES = [1e-30, 1e-8, 0.3, 1, 20, 100, 1e4, 1e20]
EDGES = np.array([0, *SIZES, *(-size for size in SIZES)], np.float32)
WIDTH = 4
# Rules that round nothing, or give no floats.
EXACT = """clamp clip clamp_min clamp_max maximum minimum neg negative abs absolute sign sgn floor ceil round trunc
lt less le less_equal gt greater ge greater_equal eq ne not_equal isnan isinf logical_not logical_and logical_or
logical_xor bitwise_not bitwise_and __and__ bitwise_or __or__ bitwise_xor __xor__ fmod where masked_fill relu relu6
hardtanh threshold max amax cummax argmax min amin cummin argmin any all gather index_select embedding index
_unsafe_index one_hot scatter index_copy max_pool1d max_pool2d max_pool3d max_pool1d_with_indices
max_pool2d_with_indices max_pool3d_with_indices __lshift__ __rshift__ bitwise_left_shift bitwise_right_shift
sort topk"""
UNARY = """exp exp2 expm1 log log2 log1p log10 sqrt rsqrt tanh erf erfc sin cos tan sinh cosh reciprocal square sigmoid
log_sigmoid silu gelu softplus mish elu selu celu leaky_relu hardsigmoid hardswish"""
BINARY = "add sub subtract rsub mul multiply div divide true_divide logaddexp xlogy"
ALONG = "sum mean prod cumsum cumprod logcumsumexp logsumexp softmax log_softmax _safe_softmax"


def labels(x):
    return torch.arange(x.shape[0], device=x.device) % WIDTH


def cube(x, rank):
    return x.view(-1, 1, *[1] * (rank - 1), WIDTH)


def scattered(function):
    return lambda x, y: function(x, torch.arange(WIDTH, device=x.device) // 2, y)


def one_step(name, gates):
    def step(x, y):
        state, weight = y[None, :, :1], torch.ones(gates, 1, device=x.device)
        states = (state, y[None, :, 1:2]) if name == "lstm" else state
        return getattr(torch, name)(x[None, :, :1], states, [weight, weight / 2], False, 1, 0.0, False, False, False)

    return step


# A key names the rules that a row stands for, and a word in brackets tells rows apart.
ROWS = {
    **{name: lambda x, y, name=name: getattr(aten, name)(x) for name in UNARY.split()},
    **{name: lambda x, y, name=name: getattr(aten, name)(x, y) for name in BINARY.split()},
    **{name: lambda x, y, name=name: getattr(aten, name)(x, 1) for name in ALONG.split()},
    "var var_mean": lambda x, y: (x.var(1), *torch.var_mean(x, 1)),
    "std std_mean": lambda x, y: x.clamp(-1e18, 1e18).std(1) + 1e-20,  # A CPU squares in float64, and a GPU does not.
    "floor_divide": lambda x, y: x // y.clamp(-1e4, 1e4),
    "remainder": lambda x, y: x % y.clamp(-1e4, 1e4),
    "_softmax _log_softmax": lambda x, y: (aten._softmax(x, 1, False), aten._log_softmax(x, 1, False)),
    "pow": lambda x, y: (x**3, x**-2, x**1.5, x**-0.5, 2.0**x, 0.9**x),
    "gelu (tanh)": lambda x, y: F.gelu(x, approximate="tanh"),
    "softplus (beta)": lambda x, y: F.softplus(x, 2, 10),
    "prelu _prelu_kernel": lambda x, y: F.prelu(x, y[1]),
    "lerp": lambda x, y: (x.lerp(y, 1.0), x.lerp(y, 0.25), x.lerp(y, y.clamp(0, 1))),
    "addcmul addcdiv": lambda x, y: (x.addcmul(x, y), x.addcdiv(x, y)),
    "linalg_vector_norm norm frobenius_norm": lambda x, y: (x.norm(dim=1), x.norm(1, 1), x.norm(3, 1)),
    "(normalize)": lambda x, y: (F.normalize(x), F.cosine_similarity(x, y)),
    "(masked)": lambda x, y: [f(x.masked_fill(x <= 0, -INF), 1) for f in (torch.logsumexp, torch.logcumsumexp)],
    "(both masked)": lambda x, y: torch.logaddexp(x.masked_fill(x <= 0, -INF), y.masked_fill(y <= 0, -INF)),
    "matmul mm bmm linear einsum": lambda x, y: (x @ y[:8].T, F.linear(x, y[:8]), torch.einsum("ij,ij->i", x, y)),
    "mv dot outer": lambda x, y: (x.mv(y[2]), x[3].dot(y[3]), x[:, 0].outer(y[2])),
    "addmm addmv baddbmm": lambda x, y: (x.addmm(x, y[:WIDTH]), x[:, 0].addmv(x, y[2])),
    "scaled_dot_product_attention": lambda x, y: F.scaled_dot_product_attention(
        x.clamp(-1e4, 1e4)[:, :, None], x.clamp(-1e4, 1e4)[:, :, None], y[:, :, None], is_causal=True
    ),
    "layer_norm native_layer_norm": lambda x, y: F.layer_norm(x.clamp(-1e18, 1e18), [WIDTH]),
    "rms_norm": lambda x, y: F.rms_norm(x, [WIDTH]),
    "group_norm native_group_norm": lambda x, y: F.group_norm(x.clamp(-100, 100)[:, None], 1),
    "instance_norm": lambda x, y: F.instance_norm(x.clamp(-100, 100)[None]),
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training": lambda x, y: (
        F.batch_norm(x.clamp(-100, 100).T, None, None, training=True)
    ),
    "nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward": lambda x, y: F.nll_loss(x, labels(x)),
    "cross_entropy_loss": lambda x, y: (
        F.cross_entropy(x, labels(x), reduction="none"),
        F.cross_entropy(x, labels(x), reduction="none", label_smoothing=0.1),
        F.cross_entropy(x, y.softmax(1), reduction="none"),
    ),
    "kl_div": lambda x, y: [F.kl_div(x, y, reduction="none", log_target=flag) for flag in (False, True)],
    "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.clamp(0, 1), reduction="none"
    ),
    "(binary_cross_entropy)": lambda x, y: F.binary_cross_entropy(x.clamp(0, 1), y.clamp(0, 1), reduction="none"),
    "mse_loss l1_loss smooth_l1_loss huber_loss": lambda x, y: [
        loss(x, y, reduction="none") for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
    ],
    **{name: one_step(name, gates) for name, gates in {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}.items()},
    "pairwise_distance": F.pairwise_distance,
    "triplet_margin_loss": lambda x, y: F.triplet_margin_loss(x, y, -y, reduction="none"),
    "convolution convolution_backward conv1d conv2d conv3d": lambda x, y: F.conv1d(cube(x, 1), cube(y[2:4], 1)),
    "conv_transpose1d conv_transpose2d conv_transpose3d": lambda x, y: F.conv_transpose1d(cube(x, 1), cube(y[2], 1)),
    "avg_pool1d avg_pool2d avg_pool3d": lambda x, y: F.avg_pool1d(x, 2),
    " ".join(f"{u}adaptive_avg_pool{n}d" for u in ("", "_") for n in "123"): lambda x, y: F.adaptive_avg_pool1d(x, 3),
    "index_add scatter_add index_put _index_put_impl embedding_dense_backward max_pool2d_with_indices_backward "
    "max_pool3d_with_indices_backward": scattered(lambda x, at, y: x.index_add(1, at, y)),
}
GRADIENTS = """tanh sigmoid log_sigmoid silu gelu softplus mish elu expm1 log1p sqrt rsqrt erf sinh logaddexp xlogy div
softmax log_softmax logsumexp"""
ABSOLUTE = {
    # No term has these as one operation. Their formulas lose what is small beside the operands, and torch does not.
    "erfc": lambda x, y: 1e-7,
    "remainder": lambda x, y: 1e-6 * (abs(x) + abs(y)),
    "instance_norm": lambda x, y: 1e-3,  # A CPU computes x * scale - mean * scale, and a GPU does not.
}


def _inputs():
    """Every pair of edges, and then rows with a tie, a large mean, or one size."""
    x, y = (np.append(grid, [1, 2, 3]).reshape(-1, WIDTH) for grid in np.meshgrid(EDGES, EDGES))
    ramp = np.array([-1.5, 0.25, 1, 2])
    rows = np.concatenate([EDGES[:, None] * ones for ones in (np.ones(WIDTH), ramp)] + [EDGES[:, None] + ramp])
    return [np.concatenate(parts).astype(np.float32) + 0.0 for parts in ((x, rows), (y, np.roll(rows, 1, 1)))]


X, Y = _inputs()
ARGS = [f"{name}=f32[{len(X)},{WIDTH}]" for name in "xy"]


def _by_torch(function, x, y, backward):
    x, y = (torch.tensor(a, requires_grad=backward) for a in (x, y))
    results = function(x, y)
    results = list(results) if isinstance(results, tuple | list) else [results]
    if backward:
        gradients = [torch.arange(r.shape[-1]).expand_as(r) % 3 + 1.0 for r in results]
        results += torch.autograd.grad(results, [x, y], gradients, materialize_grads=True)
    return [result.detach().double().numpy() for result in results]


def _by_formula(output):
    def read(name, at):
        array = {"x": X, "y": Y}.get(name)
        if array is None:  # A gradient.
            return at[-1] % 3 + 1
        return array[tuple(np.clip(i, 0, n - 1) for i, n in zip(at, array.shape, strict=True))]

    def narrow(term, value):
        return np.asarray(value, np.float32) if term.sort.name == "REAL" else value

    shape = [size.integer for size in output.sizes]
    at = dict(zip(output.indices, np.indices(shape, sparse=True), strict=True))
    return np.broadcast_to(evaluate(output.evaluated, at, read, np.float32, narrow), shape).astype(np.float64)


def _check(name, backward=False):
    """Where torch's result is NaN nothing is asked. The tolerance is how far it moves when its inputs do by 4 ulps."""
    function, random = ROWS[name], np.random.default_rng(0)
    outputs = lowered(function, ARGS, backward=backward).spec.outputs
    nearby = [[a * (1 + random.choice([-4, 4], a.shape) * 2.0**-23).astype("f") for a in (X, Y)] for _ in range(6)]
    runs = [_by_torch(function, x, y, backward) for x, y in [(X, Y), *nearby]]
    for output, theirs, *others in zip(outputs, *runs, strict=True):
        ours = _by_formula(output)
        with np.errstate(all="ignore"):
            moves = np.nan_to_num(np.abs(np.array(others) - theirs), posinf=0).max(0)
            allowed = 1e-5 * np.abs(theirs) + 2 * moves + 1e-37 + ABSOLUTE.get(name, lambda x, y: 0)(X, Y)
            allowed += 1e-6 * backward  # Gradients such as 1 - tanh**2 cancel in torch too.
            wrong = ~(np.isnan(theirs) | (ours == theirs) | (np.isfinite(theirs) & (np.abs(ours - theirs) <= allowed)))
        found = [(at, ours[at], theirs[at]) for at in map(tuple, np.argwhere(wrong)[:3].tolist())]
        assert not found, f"{output.name}: {wrong.sum()} of (index, ours, torch's), such as {found}"


def test_every_rule_that_rounds_has_a_row():
    named = {name for key in (*ROWS, EXACT) for name in key.split() if name[0] != "(" and name[-1] != ")"}
    assert named == {name for name, rule in RULES.items() if rule.arithmetic}


@pytest.mark.parametrize("name", ROWS, ids=lambda name: name[:30])
def test_the_float_form_overflows_and_cancels_only_where_torch_does(name):
    _check(name)


@pytest.mark.parametrize("name", GRADIENTS.split())
def test_so_does_its_gradient(name):
    _check(name, backward=True)


def _roundings(function, args, dtype, backward=False):
    """How many each output has in floats, beyond those of its definition."""
    outputs = lowered(function, args, backward=backward).spec.outputs
    counts = [
        [sum(t.rounding == dtype for t in subterms(form, TermOp.ROUNDED)) for form in (y.evaluated, y.formula)]
        for y in outputs
    ]
    return [in_floats - defined for in_floats, defined in counts]


CONV = ["x=f32[2,3,8]", "w=f32[3,3,2]"]


def test_float32_convolutions_take_tf32_operands():
    assert _roundings(F.conv1d, CONV, TF32, backward=True) == [2, 2, 2]
    assert _roundings(F.conv_transpose1d, CONV, TF32) == [2]
    assert _roundings(F.conv1d, [arg.replace("f32", "f64") for arg in CONV], TF32) == [0]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert _roundings(F.conv1d, CONV, TF32) == [0]


def test_matrix_products_take_them_only_when_asked():
    args = ["a=f32[M,K]", "b=f32[K,N]"]
    assert _roundings(torch.matmul, args, TF32) == [0]
    with Tf32.now().held():
        torch.set_float32_matmul_precision("high")
        assert _roundings(torch.matmul, args, TF32) == [2]
    assert torch.get_float32_matmul_precision() == "highest"


def test_one_files_settings_do_not_reach_another(tmp_path):
    fast, plain, importer = tmp_path / "fast.py", tmp_path / "plain.py", Importer("h100")
    fast.write_text("import torch\ntorch.backends.cuda.matmul.allow_tf32 = True\n")
    plain.write_text("import torch\n")
    for path in fast, fast, plain:
        with surroundings(path):
            importer.module(path)
            assert Tf32.now() == importer.tf32_of(path) == Tf32(conv=True, matmul=path is fast)
        assert not Tf32.now().matmul


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, y: x.logsumexp(1), 4),
        (lambda x, y: F.cross_entropy(x, labels(x)), 1),
        (F.mse_loss, 1),
        (F.pairwise_distance, 2),
        (lambda x, y: F.conv1d(x[None], y[..., None], y[0]), 1),
        (lambda x, y: x.softmax(1), 0),
    ],
)
def test_a_composite_operator_stores_its_intermediates_in_half_precision(function, count):
    assert _roundings(function, ["x=bf16[4,4]", "y=bf16[4,4]"], BF16) == [count]
