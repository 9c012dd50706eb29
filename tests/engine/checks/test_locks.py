"""A sum under a spin lock is read as atomic additions, but only if the lock really guards it."""

import pytest
from verifying import verified

SOURCE = """
@triton.jit
def kernel(X, OUT, LOCK, FLAG, N):
    row, i = tl.program_id(0), tl.arange(0, 64)
    share = tl.load(X + row * N + i, mask=i < N, other=0.0)
    lock, out = LOCK + row % 4, OUT + row % 4 * N + i
    while tl.atomic_cas(lock, 0, 1) != 0:
        pass
    {update}
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)

def run(x):
    out = torch.zeros(4, x.shape[1], device=x.device)
    lock = torch.zeros(8, dtype=torch.int32, device=x.device)
    flag = torch.zeros(8, dtype=torch.int32, device=x.device)
    kernel[(x.shape[0],)](x, out, lock, flag, x.shape[1])
    return out
"""
PLAIN = SOURCE.format(update="tl.store(out, tl.load(out, mask=i < N) + share, mask=i < N)")
FLAGGED = SOURCE.format(
    update="""if tl.load(FLAG + row % 4) == 0:
        tl.atomic_xchg(FLAG + row % 4, 1)
    else:
        share += tl.load(out, mask=i < N)
    tl.store(out, share, mask=i < N)"""
)


def checked(source, *change):
    assert not change or change[0] in source
    source = source.replace(*change) if change else source
    return verified(source, "x.view(-1, 4, x.shape[1]).sum(0)", ["x=f32[4*M,N]"], ["M <= 64", "2 <= N <= 64"])


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (PLAIN, ()),
        (FLAGGED, ()),
        (PLAIN, ("tl.atomic_cas(lock, 0, 1) != 0", "tl.atomic_xchg(lock, 1, sem='acquire') == 1")),
        (PLAIN, ("LOCK + row % 4", "LOCK + row % 2")),  # A coarser lock is still a lock.
    ],
)
def test_a_guarded_sum_is_proved(source, change):
    assert checked(source, *change).level == "PROVED"


@pytest.mark.parametrize(
    ("source", "old", "new", "reason"),
    [
        (PLAIN, "    tl.debug_barrier()\n", "", "this wait on an atomic"),
        (PLAIN, "!= 0", "== 0", "this wait on an atomic"),
        (PLAIN, "(lock, 0, 1)", "(lock, 0, 0)", "this wait on an atomic"),
        (PLAIN, "(lock, 0, 1)", "(lock, 0, 1, sem='relaxed')", "this wait on an atomic"),
        (PLAIN, "xchg(lock, 0)", "xchg(lock, 0, sem='relaxed')", "this wait on an atomic"),
        (PLAIN, "xchg(lock, 0)", "xchg(lock, 1)", "this wait on an atomic"),
        (PLAIN, "xchg(lock, 0)", "xchg(LOCK, 0)", "this wait on an atomic"),
        (PLAIN, "tl.load(out, mask=i < N) +", "tl.load(out, mask=i < N) * 2 +", "this wait on an atomic"),
        (PLAIN, "tl.load(out, mask=i < N)", "tl.load(out, mask=i < 1, other=0.0)", "this wait on an atomic"),
        (PLAIN, "LOCK + row % 4", "LOCK + row % 8", "touched without its lock"),
        (PLAIN, "xchg(lock, 0)", "xchg(lock, 0)\n    tl.atomic_add(out, 0.0, mask=i < N)", "touched without its lock"),
        (PLAIN, "    while", "    tl.store(lock, 0)\n    while", "may touch the lock"),
        (PLAIN, "lock = torch.zeros", "lock = torch.ones", "may not start free"),
        (PLAIN, "lock = torch.zeros", "lock = torch.empty", "may not start free"),
        (PLAIN, "* N + i\n", "* N + i // 2\n", "two lanes"),
        (FLAGGED, "out = torch.zeros", "out = torch.ones", "may not start at 0"),
        (FLAGGED, "FLAG + row % 4", "FLAG + row % 8", "touched without its lock"),
        (FLAGGED, "% 4, 1)", "% 4, 0)", "this wait on an atomic"),
        (FLAGGED, "% 4) == 0", "% 4) != 0", "this wait on an atomic"),
        (FLAGGED, "% 4, 1)", "% 4, 1)\n        share = share * 2", "this wait on an atomic"),
    ],
)
def test_a_lock_that_may_not_guard_its_sum_does_not_pass(source, old, new, reason):
    result = checked(source, old, new)
    assert result.result == "UNKNOWN" and reason in result.reason


def test_a_wrong_share_is_refuted():
    (finding,) = checked(PLAIN, "+ share", "+ share * 2").findings
    assert finding.code == "wrong-value"


@pytest.mark.parametrize(
    ("source", "second", "result"),
    [
        (FLAGGED, {}, "PASSED"),
        (FLAGGED, {"% 4) == 0": "% 4) != 2", "% 4, 1)": "% 4, 2)"}, "UNKNOWN"),  # It takes 1 for "nothing yet".
        (PLAIN.replace("!= 0", "== 1"), {"0, 1) == 1": "0, 2) == 2"}, "UNKNOWN"),  # Neither waits for the other.
    ],
)
def test_two_sections_must_understand_each_other(source, second, result):
    first = again = source[source.index("    share =") : source.index("def run")]
    for old, new in second.items():
        again = again.replace(old, new)
    twice, reference = source.replace(first, first + again), "2 * x.view(-1, 4, x.shape[1]).sum(0)"
    assert verified(twice, reference, ["x=f32[8,64]"], []).result == result
