"""A grid that is sized by a compiled kernel's registers and shared memory."""

import pytest
from verifying import verified

SOURCE = """
@triton.jit
def kernel(X, OUT, M):
    for row in range(tl.program_id(0), M, tl.num_programs(0)):
        x = tl.load(X + row * 1024 + tl.arange(0, 1024))
        tl.store(OUT + row * 1024 + tl.arange(0, 1024), x - tl.max(x))

def run(x):
    out = torch.empty_like(x)
    warm = kernel.warmup(x, out, x.shape[0], grid=(1,))
    warm._init_handles()
    occupancy = min(65536 // (warm.n_regs * 128), 232448 // warm.metadata.shared)
    warm[(min(132 * occupancy, x.shape[0]), 1, 1)](x, out, x.shape[0])
    return out
"""


def checked(*change, reference="x - x.amax(1, keepdim=True)"):
    assert not change or change[0] in SOURCE
    return verified(SOURCE.replace(*change) if change else SOURCE, reference, ["x=f32[M,1024]"], ["M <= 65536"])


@pytest.mark.parametrize("change", [(), ("warm[", "kernel[")])
def test_any_occupancy_is_covered(change):
    assert checked(*change).level == "PROVED"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("tl.num_programs(0)", "2 * tl.num_programs(0)", "compiled kernel's resources"),
        ("132 * occupancy", "occupancy // 4", "compiled kernel's resources"),  # There may be no program.
        ("warmup(x, out, x.shape[0]", "warmup(x, out, 1", "other arguments"),
        ("    warm._init_handles()\n", "", "this use of a compiled kernel"),
    ],
)
def test_a_wrong_twin_does_not_pass(old, new, reason):
    result = checked(old, new)
    assert result.result == "UNKNOWN" and reason in result.reason


@pytest.mark.parametrize("kept", ["warm", "occupancy"])
def test_what_is_kept_for_a_later_call_is_no_fault(kept):
    source = SOURCE.replace("    warm[(", f"    {kept} = KEPT.setdefault(0, {kept})\n    warm[(") + "KEPT = {}\n"
    assert verified(source, "x - x.amax(1, keepdim=True)", ["x=f32[M,1024]"], ["M <= 65536"]).result == "UNKNOWN"


def test_a_division_by_no_shared_memory_does_not_pass():
    result = checked("x - tl.max(x)", "2 * x", reference="2 * x")
    assert result.result == "UNKNOWN" and "`metadata.shared` is 0" in result.reason
