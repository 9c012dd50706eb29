"""A buffer that is too large to spell out is made again by the calls that made it."""

import pytest

IMPORTS = "import torch, triton, triton.language as tl\nfrom torch import nn\n"
MODULE = """
class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        {init}
        self.register_buffer("table", table)

    def forward(self, x):
        {forward}
"""
INPUTS = "\ndef get_inputs():\n    return [torch.rand(32, 32)]\n\ndef get_init_inputs():\n    return []\n"
KERNEL = """
@triton.jit
def kernel(X, T, Y, SPOIL: tl.constexpr):
    i = tl.arange(0, 1024)
    t = tl.load(T + i)
    tl.store(Y + i, tl.load(X + i) * t)
    if SPOIL:
        tl.store(T + i, 2 * t)
"""
MASK = "table = torch.ones(32, 32).tril()"
STRIPES = "table = torch.zeros(32, 32); table[:, ::2] = torch.arange(32.0)[:, None]"


def check(gate, init, own, reference="return x * self.table", spoil=False):
    problem = IMPORTS + MODULE.format(name="Model", init=init, forward=reference) + INPUTS
    launch = f"kernel[(1,)](x, self.table, y := torch.empty_like(x), {spoil}); return y"
    source = IMPORTS + KERNEL + MODULE.format(name="ModelNew", init=own, forward=launch)
    return gate.check(source, reference=problem, eval=True)


@pytest.mark.parametrize(
    ("init", "own", "result"),
    [
        (MASK, MASK, "PASSED"),
        (MASK, "table = torch.triu(torch.ones(32, 32, device='cuda')).t().contiguous()", "PASSED"),
        (STRIPES, STRIPES, "PASSED"),
        (MASK, "table = torch.ones(32, 32).tril(1)", "FAILED"),
        (MASK, f"{MASK}; table[31, 31] = 0", "FAILED"),
        (MASK, "table = torch.ones(32, 32).triu().t()", "FAILED"),  # The kernel ignores its strides.
        (STRIPES, STRIPES.replace("::2", "1::2"), "FAILED"),
        (MASK, "table = torch.empty(32, 32)", "FAILED"),
        (MASK, f"{MASK}; table[3].normal_()", "UNKNOWN"),
        (MASK, f"{MASK}; nn.init.trunc_normal_(table)", "UNKNOWN"),
        (MASK, f"{MASK}; table[:2, :2] = torch.rand(2, 2)", "UNKNOWN"),
    ],
)
def test_a_large_constant_has_its_own_values(gate, init, own, result):
    outcome = check(gate, init, own)
    assert outcome.result == result, outcome.feedback


def test_only_the_solution_may_use_one(gate):
    assert check(gate, "table = torch.ones(1)", MASK, "return x.tril()").passed


def test_a_call_that_changes_one_keeps_state(gate):
    assert "keeps state" in check(gate, MASK, MASK, spoil=True).feedback


WEIGHT = "table = nn.Parameter(torch.zeros({}))"


@pytest.mark.parametrize(
    ("init", "change"),
    [
        (MASK, "table.apply_(lambda v: 1.0)"),
        (MASK, "table.map_(table, lambda a, b: 1.0)"),
        (MASK, "nn.functional.batch_norm(torch.ones(2, 32), table[0], table[1], training=True)"),
        (WEIGHT.format(8), "table.data.apply_(lambda v: 1.0)"),
        (WEIGHT.format(8), "table.data.numpy()[0] = 1"),
        ("table = nn.BatchNorm1d(8)", "table(torch.randn(4, 8))"),
        ("table = nn.BatchNorm1d(8)", "table(torch.ones(4, 8))"),
        ("table = nn.InstanceNorm1d(8, track_running_stats=True)", "table(torch.randn(4, 8, 3))"),
    ],
)
def test_a_write_that_torch_does_not_declare_is_seen(gate, init, change):
    used = "self.table.running_mean" if "Norm" in init else "self.table.flatten()[:8]"

    def module(name, init, forward):
        text = MODULE.format(name=name, init=init, forward=forward)
        return text if MASK in init else text.replace('self.register_buffer("table", table)', "self.table = table")

    problem = IMPORTS + module("Model", init, f"return x * {used}.repeat(32, 4)") + INPUTS
    launch = f"kernel[(1,)](x, {used}.repeat(32, 4), y := torch.empty_like(x), False); return y"
    answers = (IMPORTS + KERNEL + module("ModelNew", own, launch) for own in (init, f"{init}; {change}"))
    assert [gate.check(answer, reference=problem, eval=True).passed for answer in answers] == [True, False]
