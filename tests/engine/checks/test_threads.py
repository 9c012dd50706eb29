"""The order of one program's accesses, where it rests on layouts, on the pipeliner or on the copy engine."""

import textwrap

import pytest
from launching import analyzed

from formalera import frontends
from formalera.frontends.backend.builds import Builds

# `j` is `i`, and the compiler cannot see that it is contiguous.
LANES = "i = tl.arange(0, 4096)\nj = i * tl.num_programs(1)\nx = tl.load(X + i)\n"
NO_RACE = "may read what an earlier iteration stored"  # Only the value is in doubt.
ALLOCATOR = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("tl.store(Y + i, x)\ntl.store(Z + i, tl.load(Y + i))", "PROVED"),
        ("tl.store(Y + j, x)\ntl.store(Z + i, tl.load(Y + i))", "RACE warps race on Y"),
        ("tl.store(Y + j, x)\ntl.debug_barrier()\ntl.store(Z + i, tl.load(Y + i))", "PROVED"),
        ("tl.store(Y + j, x)\ntotal = tl.sum(x)\ntl.store(Z + i, tl.load(Y + i) / total)", "PROVED"),
        ("tl.store(Y + j, x)\ntl.sum(x)\ntl.store(Z + i, tl.load(Y + i))", "RACE warps race on Y"),
        ("old = tl.load(Y + i)\ntl.store(Y + j, 1.0)\ntl.store(Z + i, old)", "RACE warps race on Y"),
        ("old = tl.load(Y + i)\ntl.store(Y + i, x)\ntl.store(Z + i, old)", "PROVED"),
        ("old = tl.load(Y + i)\ntl.store(Y + j, tl.where(i < 4096, 1.0, old))\ntl.store(Z + i, old)", "race on Y"),
        ("tl.store(Y + j, 0.5)\ntl.store(Y + i, x)", "RACE warps race on Y"),
        ("tl.store(Y + j, 0.5)\ntl.atomic_add(Y + i, x)", "race on Y"),
        ("old = tl.load(Y + i + 1)\ntl.store(Y + i, x)\ntl.store(Z + i, old)", "RACE lanes race on Y"),
        ("tl.store(Y + i, tl.load(Y + i + 1))", "could neither rule out nor reproduce: lanes race on Y"),
    ],
)
def test_a_lane_is_not_a_thread(body, expected):
    assert expected in analyzed(LANES + body)


def test_an_update_in_place_needs_no_compiler(monkeypatch):
    monkeypatch.delenv("FORMALERA_COMPILE_ALL", raising=False)
    monkeypatch.setattr(frontends, "BUILDS", Builds(stages=pytest.fail))
    body = "h = tl.load(Y + i)\nfor _ in range(N):\n    h = h * 0.5 + x\ntl.store(Y + j, h)"
    assert analyzed(LANES + body).startswith("PROVED")


def test_an_update_in_place_is_judged_without_what_earlier_steps_wrote(monkeypatch):
    monkeypatch.delenv("FORMALERA_COMPILE_ALL", raising=False)
    monkeypatch.setattr(frontends, "BUILDS", Builds(stages=pytest.fail))
    assert analyzed(LANES + "tl.store(Y + j, tl.load(Y + i) + x)").startswith("PROVED")


def test_an_update_in_place_is_judged_without_what_its_own_launch_wrote(monkeypatch):
    monkeypatch.delenv("FORMALERA_COMPILE_ALL", raising=False)
    monkeypatch.setattr(frontends, "BUILDS", Builds(stages=pytest.fail))
    body = "tl.store(Y + i, tl.sum(x))\ntl.debug_barrier()\ntl.store(Y + j, tl.load(Y + i) + x)"
    assert analyzed(LANES + body).startswith("PROVED")


def test_a_dropped_load_is_not_kept_by_another_of_the_same_tensor():
    body = "old = tl.load(Y + i)\ntl.store(Y + j, tl.where(i < 4096, tl.load(Y + 4096 + j), old))\ntl.store(Z + i, old)"
    assert "race on Y" in analyzed(LANES + body)


def test_a_dropped_load_is_not_kept_by_another_of_the_same_values():
    body = "old = tl.load(Y + i)\ntl.store(Y + j, tl.where(i < 4096, x, old))\ntl.store(Z + i, old)"
    assert "race on Y" in analyzed(LANES + body, before="y = x.clone()")


def test_each_specialisation_has_its_own_layouts():
    body = (
        "i = tl.arange(0, 4096)\ntl.store(Y + N % 7 + i, 1.0)\ntl.store(Z + i, tl.load(Y + N % 7 + i) + tl.load(X + i))"
    )
    assert "RACE warps race on Y" in analyzed(body)


@pytest.mark.parametrize(
    ("stages", "ahead", "barrier", "expected"),
    [
        (3, 1, "pass", "RACE a pipelined load of Y"),
        (1, 1, "pass", NO_RACE),
        (3, 1, "tl.debug_barrier()", NO_RACE),
    ],
)
def test_the_pipeliner_lifts_a_load_above_an_earlier_iterations_store(stages, ahead, barrier, expected):
    body = f"""
        i = tl.arange(0, 512)
        for start in tl.range(0, N - 2048, 512, num_stages={stages}):
            y = tl.load(Y + start + i)
            tl.store(Z + start + i, y)
            tl.store(Y + start + {ahead} * 512 + i, tl.load(X + start + i))
            {barrier}
    """
    assert expected in analyzed(body)


@pytest.mark.parametrize(("device", "expected"), [("h100", "no barrier orders the copy engine"), ("a100", "PROVED")])
def test_a_barrier_does_not_order_a_descriptors_store(device, expected):
    body = """
        i = tl.arange(0, 64)
        tl.make_tensor_descriptor(Y, [64], [1], [64]).store([0], tl.load(X + i))
        tl.debug_barrier()
        tl.store(Z + i, tl.load(Y + i))
    """
    assert expected in analyzed(body, before=ALLOCATOR, device=device)


@pytest.mark.parametrize(("stages", "expected"), [(1, "PROVED"), (3, "warps race on Y")])
def test_a_descriptors_load_ends_before_the_next_access_unless_it_is_pipelined(stages, expected):
    body = f"""
        i, rows = tl.arange(0, 256), tl.make_tensor_descriptor(Y, [4096], [1], [256])
        for trip in tl.range(16, num_stages={stages}):
            old = rows.load([trip * 256])
            rows.store([trip * 256], tl.load(X + i))
            tl.store(Z + trip * 256 + i, old)
    """
    assert expected in analyzed(body, before=ALLOCATOR)


def test_a_stride_of_a_single_row_moves_the_layouts_too():
    body = """
        i = tl.arange(0, 4096)
        x = tl.load(X + tl.program_id(0) * S + i)
        tl.store(Y + tl.program_id(0) * S + i, x)
        tl.store(Z + tl.program_id(0) * 4096 + i, tl.load(Y + tl.program_id(0) * 4096 + i))
    """
    parts = {"x": "f32[M,4096]", "parameters": "S", "grid": "(x.shape[0],)", "options": "x.stride(0)"}
    assert analyzed(body, where="2 <= M <= 8", **parts).startswith("PROVED")
    assert "warps race on Y" in analyzed(body, where="M <= 8", **parts)


def test_arguments_that_are_products_of_each_other():
    body = """
        i = tl.program_id(0) * W + tl.arange(0, 128)
        inside = tl.arange(0, 128) < W
        tl.store(Y + i, tl.load(X + i, mask=inside), mask=inside)
        tl.store(Z + i, tl.load(Y + i, mask=inside) / N, mask=inside)
    """
    parts = {"x": "f32[M,W]", "parameters": "W", "grid": "(x.shape[0],)", "options": "x.shape[1]"}
    assert analyzed(body, where=["M <= 4096", "W <= 128"], **parts).startswith("PROVED")


def test_a_reduction_that_an_early_return_skips_orders_nothing():
    top = "@triton.jit\ndef total(x, N):\n    if N > 70000:\n        return 1.0\n    return tl.sum(x)"
    body = "tl.store(Y + j, x)\nt = total(x, N)\ntl.store(Z + i, tl.load(Y + i) / t)"
    assert "warps race on Y" in analyzed(LANES + body, top=top)


def test_a_constexpr_size_that_is_pipelined_only_when_it_is_large():
    body = """
        i = tl.arange(0, 1024)
        for s in tl.range(0, C, 1024, num_stages=3):
            tl.store(Y + s + i, tl.load(X + s + i))
            tl.store(Z + s + i, tl.load(Y + s + i))
    """
    parts = {"parameters": "C: tl.constexpr", "options": "x.numel()", "where": ["N <= 8192", "N % 1024 == 0"]}
    assert "a pipelined load of Y" in analyzed(body, **parts)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("tl.store(Z + r * 8 + c, h)", "PROVED"),
        ("tl.store(Z + c * 8 + r, h)", "warps race on Y"),
        ("tl.store(Z + r * 8 + c, tl.trans(h))", "warps race on Y"),
        ("k = tl.arange(0, 64)\ntl.store(Z + (r * 8 + c)[:, :, None] * 64 + k, h[:, :, None] * k)", "warps race on Y"),
    ],
)
def test_a_small_tile_that_is_updated_in_place_has_copies(use, expected):
    body = """
        r, c = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
        h = tl.load(Y + r * 8 + c)
        tl.store(Y + r * 8 + c, h + 1)
    """
    assert expected in analyzed(textwrap.dedent(body) + use, before="y.copy_(x)")
