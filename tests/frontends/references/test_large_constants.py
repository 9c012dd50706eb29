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
