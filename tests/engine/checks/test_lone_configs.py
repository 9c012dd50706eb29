"""A tuner keeps the one config that pruning leaves, as it keeps one that wins its trials."""

import pytest
from verifying import verified

SOURCE = """
def fitting(configs, args, **_):
    return [config for config in configs if config.kwargs["BLOCK"] == args["N"]]

CONFIGS = [triton.Config({"BLOCK": block}) for block in (16, 32)]

@triton.autotune(CONFIGS, key=KEY, prune_configs_by={"early_config_prune": fitting})
@triton.jit
def kernel(X, Y, N, BLOCK: tl.constexpr):
    tl.store(Y + tl.arange(0, BLOCK), 2 * tl.load(X + tl.arange(0, BLOCK)))

def doubled(x):
    kernel[(1,)](x, y := torch.empty_like(x), len(x))
    return y

def run(a, b):
    return doubled(a), doubled(b)
"""


@pytest.mark.parametrize(("key", "second", "result"), [(["N"], 32, "PASSED"), ([], 16, "PASSED"), ([], 32, "UNKNOWN")])
def test_a_later_launch_with_that_key_gets_it_too(key, second, result):
    source = SOURCE.replace("KEY", repr(key))
    assert verified(source, "2 * a, 2 * b", ["a=f32[16]", f"b=f32[{second}]"], []).result == result
