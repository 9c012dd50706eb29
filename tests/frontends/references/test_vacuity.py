"""A reference that has no value on any input is an error. One that has a value on few inputs is not."""

import pytest
import torch
import torch.nn.functional as F
from beside_torch import lowered

from formalera.runtime.errors import UsageError
from formalera.targets.vacuity import require_defined

ARGS = ["x=f32[M,N]", "y=f32[M,N]"]
NOWHERE = {
    "a root": lambda x, y: torch.sqrt(-1 - x * x),
    "a logarithm": lambda x, y: torch.log(-x.abs() - 1),
    "a NaN": lambda x, y: x * float("nan"),
    "two that exclude each other": lambda x, y: (x - 1).sqrt() + (-x).log(),
    "a division by 0": lambda x, y: y / (x - x),
    "a cancelled infinity": lambda x, y: x + float("inf") - float("inf"),
    "a row that is all masked": lambda x, y: (x - float("inf")).softmax(1),
    "inside a sum": lambda x, y: (x.tanh() - 2).log().sum(1),
    "a second output": lambda x, y: (x, (x.sin() - 2).sqrt()),
    "an update": lambda x, y: x.copy_((-1 - y * y).sqrt()),
}
SOMEWHERE = {
    "positive": lambda x, y: x.log() * y.rsqrt(),
    "probabilities": lambda x, y: F.binary_cross_entropy(x, y) + (x / (1 - x)).log(),
    "of opposite signs": lambda x, y: (x - 2).log() + (-y).sqrt(),
    "far out": lambda x, y: (x - 1e6).sqrt(),
    "near 0": lambda x, y: (1e-6 - x * x).sqrt(),
    "ordered": lambda x, y: (x[:, -1] - x[:, 0]).log() + (y[:, 0] - x[:, 0]).sqrt(),
    "with a spread": lambda x, y: x / x.std(1, keepdim=True),
    "off the diagonal": lambda x, y: 1 / (x[:, :1] - x[:, 0]),
    "infinite": lambda x, y: (x * 0).log(),
    "masked": lambda x, y: F.scaled_dot_product_attention(x, y, y, is_causal=True),
}


@pytest.mark.parametrize("name", NOWHERE)
def test_a_reference_that_is_undefined_everywhere_is_an_error(name):
    with pytest.raises(UsageError, match="any kernel would pass"):
        require_defined(lowered(NOWHERE[name], ARGS).spec)


@pytest.mark.parametrize("name", SOMEWHERE)
def test_one_that_is_defined_on_some_inputs_is_not(name):
    assert require_defined(lowered(SOMEWHERE[name], ARGS).spec) is None


def test_only_the_declared_range_counts():
    assert require_defined(lowered(torch.log, ["x=f32[N] in -2..1"]).spec) is None
    with pytest.raises(UsageError):
        require_defined(lowered(torch.log, ["x=f32[N] in -2..-1"]).spec)
