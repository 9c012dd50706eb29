"""Where a reference means a rounding or an overflow, the kernel has to round or overflow alike."""

import numpy as np
import pytest
from verifying import pointwise

from formalera.domains.core.dtypes import BF16, F16, F32
from formalera.domains.core.interval import Interval
from formalera.domains.normal.laws import check_term_transfers
from formalera.domains.terms.formats import magic_range
from formalera.domains.values.extents import EXTENTS

E4, E5 = "torch.float8_e4m3fn", "torch.float8_e5m2"
HALVES = {"x": "f16[N]", "y": "f16[N]"}
TO_E4, TO_BOOL = {"dtype": E4}, {"dtype": "torch.bool"}
WIDE = "x.to(tl.float32) * y.to(tl.float32)"
FINITE = "torch.where(r.isfinite(), r, 0.0)"
MAGIC = "({} + 12582912.0) - 12582912.0".format

RIGHT = {
    "saturating": ("x * 2", f"(x * 2).clamp(-448, 448).to({E4})", TO_E4),
    "clamped": ("tl.clamp(x * 2, -448.0, 448.0)", f"(x * 2).to({E4})", TO_E4),
    "already held": ("x", f"x.float().to({E4})", {"x": "f8e4m3[N]"}),
    "no inner rounding": (WIDE, f"(x * y).to({E4})", {"x": "bf16[N]", "y": "bf16[N]", **TO_E4}),
    "saturated mask": ("x", f"x.clamp(-448, 448).to({E4})", {"x": "f32[N] in -inf..0", **TO_E4}),
    "residual": ("x - x.to(tl.bfloat16).to(tl.float32)", "x - x.bfloat16().float()", {}),
    "straight through": ("x.to(tl.bfloat16).to(tl.float32)", "x + (x.bfloat16().float() - x)", {}),
    "is held": ("x == x.to(tl.float16).to(tl.float32)", "x == x.half().float()", TO_BOOL),
    "floor": ("tl.floor((x * y).to(tl.float32))", "(x * y).floor()", HALVES),
    "overflow guard": ("r = x * y; tl.where(tl.abs(r) < float('inf'), r, 0.0)", f"r = x * y; {FINITE}", HALVES),
    "idle guard": ("x * y", f"r = x * y; {FINITE}", {}),
    "overflow check": ("libdevice.isinf((x * 8).to(tl.float16).to(tl.float32))", "(x * 8).half().isinf()", TO_BOOL),
    "magic": (MAGIC("x"), "x.round()", {}),
    "magic after a clamp": (MAGIC("tl.clamp(x * y, -127.0, 127.0)"), "(x * y).clamp(-127, 127).round()", {}),
    "magic from 0": ("(x + 8388608.0) - 8388608.0", "x.round()", {"x": "f32[N] in 0..8000000"}),
    "magic in float16": ("(x + 1536.0) - 1536.0", "x.round()", {"x": "f16[N] in -500..500"}),
    "magic in float64": ("(x + 6755399441055744.0) - 6755399441055744.0", "x.round()", {"x": "f64[N]"}),
    "magic in the reference": ("libdevice.rint(x)", MAGIC("x"), {}),
}
WRONG = {
    "clamped too soon": ("tl.clamp(x * 2, -240.0, 240.0)", f"(x * 2).to({E4})", TO_E4),
    "toward zero": ("x.to(tl.float8e5, fp_downcast_rounding='rtz')", f"x.to({E5})", {"dtype": E5}),
    "not quantised": ("x * y", f"x.to({E4}).float() * y", {}),
    "quantised too late": ("(x * y).to(tl.float8e4nv).to(tl.float32)", f"x.to({E4}).float() * y", {}),
    "a saturated infinity": ("x", f"x.to({E5})", {"x": "f32[N] in -inf..0", "dtype": E5}),
    "no residual": ("x - x", "x - x.bfloat16().float()", {}),
    "another residual": ("x - x.to(tl.bfloat16, fp_downcast_rounding='rtz')", "x - x.bfloat16().float()", {}),
    "always held": ("x == x", "x == x.half().float()", TO_BOOL),
    "floor": (f"tl.floor({WIDE})", "(x * y).floor().float()", {"dtype": "torch.float32", **HALVES}),
    "no guard": ("x * y", f"r = x * y; {FINITE}", HALVES),
    "a guard in float32": (f"r = {WIDE}; tl.where(tl.abs(r) < float('inf'), r, 0.0)", f"r = x * y; {FINITE}", HALVES),
    "no guard on exp": ("tl.exp(x)", f"r = x.exp(); {FINITE}", {}),
    "magic for nothing": (MAGIC("x"), "x + 0", {}),
    "magic below 0": ("(x + 8388608.0) - 8388608.0", "x.round()", {"x": "f32[N] in -10..10"}),
}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    kernel, reference, options = RIGHT[name]
    assert pointwise(kernel, reference, **options).level == "PROVED"


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", WRONG)
def test_wrong(name):
    kernel, reference, options = WRONG[name]
    assert pointwise(kernel, reference, **options).result == "FAILED"


def test_over_the_reals_a_cast_is_the_identity():
    assert pointwise("x - x", "x - x.bfloat16().float()", reals=True).result == "PASSED"


def test_a_cast_that_changes_nothing_is_not_asked_for():
    result = pointwise("tl.floor(x.to(tl.float32) * 4)", "(x * 4).floor()", **HALVES)
    assert result.result == "PASSED" or "equals the spec over the reals" in result.reason


def test_a_magic_number_needs_a_bound():
    assert pointwise(MAGIC("x * y"), "(x * y).round()").result != "PASSED"


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("share", [1, 1.5, -1.5, 2])
def test_a_magic_number_rounds_to_the_ends_of_its_range(dtype, share):
    magic = share * 2.0 ** (dtype.precision - 1)
    least, greatest = magic_range(magic, dtype)
    near = np.arange(0, 8, 0.25)
    x = dtype.round(np.concatenate([least + near, greatest - near, np.linspace(least, greatest, 999)]))
    assert np.array_equal(dtype.round(dtype.round(x + magic) - magic), np.rint(x))
    assert magic_range(magic + 1, dtype) is magic_range(magic * 4, dtype) is None


def test_extents_hold_every_value():
    def contains(span, value):
        return span.lo - 1e-9 <= value <= span.hi + 1e-9

    ranges = dict.fromkeys("xy", Interval(-40, 40))
    assert check_term_transfers(EXTENTS, contains, context=ranges, terms=100).total() > 30
