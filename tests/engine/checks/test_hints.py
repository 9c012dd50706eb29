"""A hint holds where its value is defined, and of the lanes that the compiler takes it to speak of."""

import pytest
from launching import analyzed

BROKEN, PROVED = "a false promise", "PROVED"
USE = "\ntl.store(Y + tl.arange(0, 64), tl.load(X + (start & 1023) + tl.arange(0, 64)))"
HELPERS = """
@triton.jit
def marked(value):
    return tl.multiple_of(value, 16)

@triton.jit(noinline=True)
def same(value):
    return value

@triton.jit(noinline=True)
def both(value):
    return value * 16, value * 3
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("start = N * 3\nif N % 16 == 0:\n    tl.multiple_of(start, 16)", BROKEN),
        ("start = N * 3\nif N % 16 != 0:\n    return\ntl.multiple_of(start, 16)", BROKEN),
        ("start = N * 3\nfor _ in range(0, 1 - N % 16):\n    start = tl.multiple_of(start, 16)", BROKEN),
        ("start = N * 3\nfor _ in range(0, 1 - N % 16):\n    start = tl.multiple_of(start, 16) + 16", BROKEN),
        ("start = N * 3\nfor _ in range(2):\n    start = tl.multiple_of(start * 8, 16)", BROKEN),
        ("start = N * 3\nif N % 16 == 0:\n    start = tl.multiple_of(N * 5, 16)", PROVED),
        ("start = tl.multiple_of(N, 16)", PROVED),
        ("start = marked(N * 3)", PROVED),
        ("start = tl.multiple_of(same(N), 16)", BROKEN),
        ("aligned, start = both(N)\ntl.multiple_of(aligned, 16)", BROKEN),
        ("start = tl.multiple_of(N.to(tl.int64), 16)", BROKEN),
        ("start = 0\nfor k in range(0, N, 3):\n    start = tl.multiple_of(k, 16)", PROVED),
        ("start = 0\ntl.multiple_of(X + N * 16, 16)", PROVED),
        ("start = 0\ntl.multiple_of(X + N * 16, 64)", "aligned only to 16 bytes"),
        ("start = 0\ntl.multiple_of(Y + N * 16, 64)", PROVED),
    ],
)
def test_where_it_holds(body, expected):
    assert expected in analyzed(body + USE, top=HELPERS)


@pytest.mark.parametrize(
    ("tile", "where", "expected"),
    [
        ("i + 64 * N", "", PROVED),
        ("(i + 16 * N).to(tl.int64)[:, None].reshape(64)", "", "which lanes the compiler takes"),
        ("tl.minimum(i, N)", "", BROKEN),
        ("tl.max_contiguous(tl.minimum(i, N), 64)", "", PROVED),
        ("tl.where(i < N, i, 0)", "", "which lanes the compiler takes"),
        ("i % N", "N % 16 == 0", PROVED),
        ("i % N", "", "which lanes the compiler takes"),
        ("i * 2", "", BROKEN),
        ("i * 16", "", PROVED),
    ],
)
def test_which_lanes_it_speaks_of(tile, where, expected):
    body = f"i = tl.arange(0, 64)\ntl.store(Y + i, tl.multiple_of({tile}, 16))"
    assert expected in analyzed(body, where=["65536 <= N <= 2**20", *filter(None, [where])])


def test_a_tile_keeps_the_runs_that_both_arms_of_a_branch_have():
    body = "i = tl.arange(0, 64)\nif N > 70000:\n    i += {}\ntl.store(Y + tl.multiple_of(i, 64), 1.0)"
    assert analyzed(body.format(64)).startswith(PROVED)
    assert BROKEN in analyzed(body.format(65))


def test_a_tile_that_a_loop_advances_keeps_its_runs():
    body = """
        i = tl.arange(0, 64)
        for _ in range(N // 64):
            tl.store(Y + tl.multiple_of(i, 64), 1.0)
            i += 64
    """
    assert analyzed(body).startswith(PROVED)


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ("i[:, None] * 16 + i[None, :]", PROVED),  # No two rows are accessed at once.
        ("i[:, None] * 17 + i[None, :]", BROKEN),
        ("i[:, None] * 0 + i[None, :]", BROKEN),  # A later offset could make them consecutive.
    ],
)
def test_the_alignment_of_a_matrix_of_pointers(offsets, expected):
    body = f"""
        i = tl.arange(0, 16)
        rows = tl.multiple_of(X + ({offsets}), [16, 16])
        tl.store(Y + i, tl.sum(tl.load(rows), 0))
    """
    assert expected in analyzed(body, where=["65536 <= N <= 2**20"])


@pytest.mark.parametrize(
    ("offsets", "loaded"),
    [
        ("i[:, None] * 65 + i[None, :] * 9", "tl.sum(tl.load(rows[:, :, None] + i[None, None, :]), 2)"),
        ("i[:, None] * 17 + i[None, :] * 17", "tl.load(tl.max_contiguous(rows + i[None, :] * -16, [1, 16]))"),
    ],
    ids=["a new axis", "a later hint"],
)
def test_runs_that_are_made_later_inherit_a_false_alignment(offsets, loaded):
    body = f"""
        i = tl.arange(0, 16)
        rows = tl.multiple_of(X + ({offsets}), [16, 16])
        tl.store(Y + i, tl.sum({loaded}, 0))
    """
    assert BROKEN in analyzed(body, where=["65536 <= N <= 2**20"])
