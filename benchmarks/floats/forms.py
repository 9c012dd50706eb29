"""The steps of a program: what torch is asked, what it computes, and other spellings that are equal over the reals.

`a` and `b` are any values, `p` and `q` positive ones, `c` is a constant, `eps` a small one and `half` a narrow dtype.
A risky spelling need not do harm in every program: the search decides that.
"""

from typing import NamedTuple


class Form(NamedTuple):
    torch: str
    meaning: str
    harmless: str = ""  # Spellings, with `;` between them.
    risky: str = ""


_LOG2E, _LN2, _ROOT_HALF = 1.4426950408889634, 0.6931471805599453, 0.7071067811865476
_E, _CENTRED = "exp(a - top(a))", "(a - mean(a))"
_VARIANCE, _ONE_PASS = f"mean({_CENTRED} * {_CENTRED})", "(mean(a * a) - mean(a) * mean(a))"
_WRONG_SHIFTS = ("0", "-top(-a)", "mean(a)", "max(top(a), 0)", "top(abs(a))", "top(b)", "top(a) / 2", "top(a) + 100")
_INNER = "0.7978845608028654 * (a + 0.044715 * a * a * a)"


def _shifted(text: str) -> str:
    """With a sum `S` of exponentials, and the shift `M` of their arguments."""
    wrong = [(f"({shift})", f"sum(exp(a - ({shift})))") for shift in _WRONG_SHIFTS]
    wrong += [(f"running_top(a, {start})", f"running_sum(a, {start})") for start in (0.0, -1e4)]
    return ";".join(text.replace("M", shift).replace("S", total) for shift, total in wrong)


def _online(text: str) -> str:
    return text.replace("M", "running_top(a, -inf)").replace("S", "running_sum(a, -inf)")


ARITHMETIC = (
    Form("a + b", "a + b", "b + a; a - -b; (a * 0.5 + b * 0.5) * 2", "(a + 4096) + (b - 4096)"),
    Form("a - b", "a - b", "-(b - a)", "(a + 1e6) - (b + 1e6)"),
    Form("a * b", "a * b", "b * a", "((a + b) * (a + b) - (a - b) * (a - b)) / 4; (a + 1) * b - b"),
    Form("a * c + b", "a * c + b", "b + c * a"),
    Form("(a + b) + c", "(a + b) + c", "a + (b + c); (a + c) + b"),
    Form("(a + b) * c", "(a + b) * c", "a * c + b * c"),
    Form("(a * b) * c", "(a * b) * c", "a * (b * c)"),
    Form("a / p", "a / p", "a * (1 / p)", "fast_div(a, p); a * p / (p * p); a * exp(-log(p))"),
    Form("a / p / q", "a / p / q", "a * (1 / p) * (1 / q)", "a / (p * q)"),
    Form("(a - b) ** 2", "(a - b) * (a - b)", "(b - a) * (b - a)", "a * a - 2 * a * b + b * b"),
    Form("(a - b) * (a + b)", "(a - b) * (a + b)", "(a + b) * (a - b)", "a * a - b * b"),
    Form("a * a - b * b", "a * a - b * b", "(a - b) * (a + b)"),
    Form("a + 0.25 * (b - a)", "a + 0.25 * (b - a)", "0.75 * a + 0.25 * b"),
    Form("torch.maximum(a, b)", "max(a, b)", "above(a, b, a, b); -min(-a, -b)", "b + max(a - b, 0)"),
    Form("a.clamp(-4, 4)", "min(max(a, -4), 4)", "max(min(a, 4), -4)", "max(a + 4, 0) - max(a - 4, 0) - 4"),
    Form("a / (1 + a.abs())", "a / (1 + abs(a))", "a * (1 / (abs(a) + 1))"),
    Form("a.to(half).float()", "cast(a, half)", "", "cast(cast(a, 'bfloat16'), half); cast(cast(a, 'float16'), half)"),
)
FUNCTIONS = (
    Form("torch.exp(a)", "exp(a)", f"exp2(a * {_LOG2E})", "fast_exp(a); 1 / exp(-a); exp(a / 2) * exp(a / 2)"),
    Form("torch.exp(a - b)", "exp(a - b)", f"exp2((a - b) * {_LOG2E})", "exp(a) / exp(b); exp(a) * exp(-b)"),
    Form("torch.exp(-a * a)", "exp(-a * a)", "exp(-(a * a))", "1 / exp(a * a)"),
    Form("torch.expm1(a)", "expm1(a)", "exp(a) - 1", "fast_exp(a) - 1"),
    Form("torch.expm1(-p) / p", "expm1(-p) / p", "expm1(-p) * (1 / p)", "(exp(-p) - 1) / p"),
    Form("torch.log1p(p) / p", "log1p(p) / p", "", "log(1 + p) / p"),
    Form("torch.log(p)", "log(p)", f"log2(p) * {_LN2}", "fast_log(p); log1p(p - 1)"),
    Form("torch.log1p(p)", "log1p(p)", "log(1 + p)", "fast_log(1 + p)"),
    Form("torch.sqrt(p)", "sqrt(p)", "1 / rsqrt(p)", "p * rsqrt(p); exp(log(p) / 2)"),
    Form("torch.rsqrt(p)", "rsqrt(p)", "1 / sqrt(p)", "sqrt(1 / p); sqrt(p) / p"),
    Form("p.sqrt() * q.sqrt()", "sqrt(p) * sqrt(q)", "sqrt(q) * sqrt(p)", "sqrt(p * q)"),
    Form("torch.sin(a)", "sin(a)", "-sin(-a)", "fast_sin(a)"),
    Form("a * torch.cos(b)", "a * cos(b)", "cos(b) * a"),
    Form("torch.logaddexp(a, b)", "max(a, b) + log1p(exp(-abs(a - b)))",
         "max(a, b) + log(exp(a - max(a, b)) + exp(b - max(a, b)))", "log(exp(a) + exp(b)); a + log1p(exp(b - a))"),
)  # fmt: skip
ACTIVATIONS = (
    Form("torch.relu(a)", "max(a, 0)", "above(a, 0, a, 0); (a + abs(a)) / 2", "max(a + 4096, 4096) - 4096"),
    Form("F.leaky_relu(a, 0.125)", "above(a, 0, a, a * 0.125)", "max(a, a * 0.125)"),
    Form("torch.sigmoid(a)", "sigmoid(a)", "1 / (1 + exp(-a))",
         "exp(a) / (1 + exp(a)); 1 - sigmoid(-a); 0.5 + 0.5 * tanh(a / 2); 1 / (1 + fast_exp(-a))"),
    Form("F.silu(a)", "a * sigmoid(a)", "a / (1 + exp(-a))", "a * exp(a) / (1 + exp(a)); a - a * sigmoid(-a)"),
    Form("torch.tanh(a)", "tanh(a)", "2 * sigmoid(2 * a) - 1; 1 - 2 / (exp(2 * a) + 1)",
         "(exp(2 * a) - 1) / (exp(2 * a) + 1); (exp(a) - exp(-a)) / (exp(a) + exp(-a))"),
    Form("F.gelu(a)", f"0.5 * a * (1 + erf(a * {_ROOT_HALF}))", f"a * (0.5 + 0.5 * erf(a * {_ROOT_HALF}))"),
    Form("F.gelu(a, approximate='tanh')", f"0.5 * a * (1 + tanh({_INNER}))", f"a * sigmoid(2 * ({_INNER}))",
         f"a * exp(2 * ({_INNER})) / (1 + exp(2 * ({_INNER})))"),
    Form("F.elu(a)", "above(a, 0, a, expm1(a))", "above(a, 0, a, exp(a) - 1); max(a, 0) + expm1(min(a, 0))",
         "max(a, 0) + above(a, 0, 0, 1) * expm1(a)"),
    Form("F.softplus(a)", "above(a, 20, a, log1p(exp(a)))", "above(a, 20, a, log(1 + exp(a)))",
         "above(a, 20, a, a + log(1 + exp(-a))); above(a, 20, a, -log(sigmoid(-a)))"),
    Form("F.logsigmoid(a)", "min(a, 0) - log1p(exp(-abs(a)))", "min(a, 0) - log(1 + exp(-abs(a)))",
         "log(sigmoid(a)); -log1p(exp(-a)); a - log(1 + exp(a))"),
)  # fmt: skip
ROWS = (
    Form("a.sum(-1, keepdim=True)", "sum(a)", "-sum(-a); mean(a) * n", "narrow_sum(a, half); sum(a + 1024) - 1024 * n"),
    Form("(a - b).sum(-1, keepdim=True)", "sum(a - b)", "sum(a) - sum(b)"),
    Form("(a * b).mean(-1, keepdim=True)", "mean(a * b)", "sum(a * b / n); sum(a * b) * (1 / n)",
         "narrow_sum(a * b, half) / n"),
    Form("a.amax(-1, keepdim=True)", "top(a)", "top(2 * a) / 2", "top(a + 4096) - 4096"),
    Form("a - a.mean(-1, keepdim=True)", _CENTRED, "(a * n - sum(a)) / n", "a - cast(mean(a), half)"),
    Form("a.var(-1, keepdim=True, correction=0)", _VARIANCE, "", f"{_ONE_PASS}; mean(a * {_CENTRED})"),
    Form("F.layer_norm(a, a.shape[-1:], None, None, eps)", f"{_CENTRED} * rsqrt({_VARIANCE} + eps)",
         f"{_CENTRED} / sqrt({_VARIANCE} + eps); a * rsqrt({_VARIANCE} + eps) - mean(a) * rsqrt({_VARIANCE} + eps)",
         f"{_CENTRED} * rsqrt({_ONE_PASS} + eps); {_CENTRED} * rsqrt(mean(a * {_CENTRED}) + eps)"),
    Form("a * torch.rsqrt((a * a).mean(-1, keepdim=True) + eps)", "a * rsqrt(mean(a * a) + eps)",
         "a / sqrt(sum(a * a) / n + eps)", "a * rsqrt(mean(cast(a * a, half)) + eps)"),
    Form("((a - b) ** 2).sum(-1, keepdim=True).sqrt()", "sqrt(sum((a - b) * (a - b)))", "sqrt(sum((b - a) * (b - a)))",
         "sqrt(sum(a * a) - 2 * sum(a * b) + sum(b * b))"),
    Form("a / (a * a).sum(-1, keepdim=True).sqrt() / (b * b).sum(-1, keepdim=True).sqrt()",
         "a / sqrt(sum(a * a)) / sqrt(sum(b * b))", "a * rsqrt(sum(a * a)) * rsqrt(sum(b * b))",
         "a / sqrt(sum(a * a) * sum(b * b))"),
    Form("p / p.sum(-1, keepdim=True)", "p / sum(p)", "p * (1 / sum(p))", "1 - (sum(p) - p) / sum(p)"),
    Form("torch.softmax(a, -1)", f"{_E} / sum({_E})", f"{_E} * (1 / sum({_E})); {_online('exp(a - M) / S')};"
         f"exp(a - (top(a) + log(sum({_E}))))", _shifted("exp(a - M) / S")),
    Form("torch.log_softmax(a, -1)", f"a - top(a) - log(sum({_E}))", f"a - (top(a) + log(sum({_E})));"
         + _online("a - M - log(S)"), f"log({_E} / sum({_E})); {_shifted('a - M - log(S)')}"),
    Form("torch.logsumexp(a, -1, keepdim=True)", f"top(a) + log(sum({_E}))", _online("M + log(S)"),
         _shifted("M + log(S)")),
    Form("(torch.softmax(a, -1) * b).sum(-1, keepdim=True)", f"sum({_E} / sum({_E}) * b)",
         f"sum({_E} * b) / sum({_E})", _shifted("sum(exp(a - M) * b) / S")),
)  # fmt: skip
SCANS = (
    Form("a.cumsum(-1)", "cumsum(a)", "-cumsum(-a)", "cumsum(a - b) + cumsum(b); cumsum(cast(a, half))"),
    Form("(a + b).cumsum(-1)", "cumsum(a + b)", "cumsum(a) + cumsum(b)", "cumsum(cast(a + b, half))"),
)  # fmt: skip
_DOT = "dot(a, b, 'ieee')"
DOTS = (
    Form("a @ b", _DOT, "-dot(-a, b, 'ieee')", "dot(a, b, 'tf32'); dot(a, b, half)"),
    Form("(a @ b) * c", f"{_DOT} * c", "dot(a * c, b, 'ieee')", "dot(a * c, b, half)"),
    Form("(a - p) @ b", "dot(a - p, b, 'ieee')", f"{_DOT} - dot(p, b, 'ieee')", "dot(a, b, half) - dot(p, b, half)"),
    Form("torch.softmax(a, -1) @ b", f"dot({_E} / sum({_E}), b, 'ieee')", f"dot({_E}, b, 'ieee') / sum({_E})",
         f"dot({_E}, b, half) / sum({_E}); dot(exp(a), b, 'ieee') / sum(exp(a))"),
)  # fmt: skip
POSITIVE = (
    Form("a * a + eps", "a * a + eps"),
    Form("a.abs() + 1", "abs(a) + 1"),
    Form("a.abs() + 1e-12", "abs(a) + 1e-12"),
    Form("torch.sigmoid(a)", "sigmoid(a)"),
    Form("torch.exp(a)", "exp(a)"),
)
# What a kernel may do to any value `a`.
DETOURS = Form(
    "a",
    "a",
    "a * 2 * 0.5; -(-a); a + a - a; a * 3 / 3",
    "(a + 1) - 1; (a + 100) - 100; (a + 1e6) - 1e6; (a + b) - b; (a - b) + b; log(exp(a)); a * 2**100 * 2**-100;"
    "a * 2**-100 * 2**100; a * 2**-60 * 2**60; a * 2**40 * 2**-40; cast(a, half); cast(a, 'bfloat16');"
    "cast(a, 'float16'); cast(a * 1024, 'float16') / 1024; a * (abs(b) + 1) / (abs(b) + 1); a * exp(b) * exp(-b)",
)
