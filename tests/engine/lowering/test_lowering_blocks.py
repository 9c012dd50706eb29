"""What the lowering emits, where it splits the sizes, and what it refuses."""

import re

import pytest
from lowering_harness import FIRST_LINE, N, define, front_end, lowered, operations, replayed, staged

from formalera.domains.core.dtypes import BF16, F32, I32, I64
from formalera.domains.core.primitives import Loop, Primitive
from formalera.domains.terms import equal
from formalera.engine.ir.errors import Invalid, Split, Unsupported
from formalera.engine.lowering import is_modelled
from formalera.engine.lowering.builtins.table import builtin

FROM_ONE = (N >= 1) & (N <= 1000)
COMBINERS = """
@triton.jit
def larger(a, b):
    return tl.maximum(b, a)
@triton.jit
def twice(a, b):
    return a + a
@triton.jit
def shifted(a, b):
    return a + b + 1
@triton.jit
def forever(x):
    return forever(x)
@triton.constexpr_function
def spin():
    while True:
        pass
"""


def assembly(text):
    return f"tl.inline_asm_elementwise({text!r}, '=r,l', [tl.load(i64)], tl.int32, True, 1)"


def emitted(body, primitive, **options):
    return [op for op in operations(lowered(define(body, COMBINERS), **options)) if op.primitive is primitive]


def test_an_offset_is_computed_at_its_own_width():
    (product,) = emitted("tl.load(f32 + pid * n)", Primitive.MULTIPLY)
    (move,) = emitted("tl.load(f32 + pid * n)", Primitive.ADD)
    assert (product.result.dtype, move.result.dtype) == (I32, I64)


def test_a_load_has_a_mask_and_pointers_of_its_full_shape():
    body = "tl.load(f32)\ntl.load(f32 + lanes[:, None], lanes < n, 0)"
    plain, wide = emitted(body, Primitive.LOAD)
    assert [len(plain.operands), len(wide.operands)] == [2, 3]
    assert wide.operands[0].shape == wide.result.shape == (16, 16)
    assert wide.operands[2].dtype == F32


def test_a_float_keeps_its_written_value():
    literals = emitted("tl.load(bf16) * 0.1", Primitive.LITERAL)
    assert (0.1, BF16) in [(op.attribute, op.result.dtype) for op in literals]


def test_a_statement_is_located_at_its_first_line():
    (store,) = emitted("pass\ntl.store(f32,  # where\n    1.0)", Primitive.STORE)
    assert (store.location.line, store.location.text) == (FIRST_LINE + 1, "tl.store(f32, 1.0)")


def test_library_code_is_located_at_its_caller():
    quotients = emitted("i, j = tl.swizzle2d(pid, pid, n, n, 2)", Primitive.QUOTIENT)
    assert {op.location.line for op in quotients} == {FIRST_LINE}


def test_a_loop_carries_only_what_changes():
    body = "a = 0\nb = 0\nfor i in range(n, 0, -2):\n    a += b\n    if C < 0:\n        b = 1"
    (loop,) = [statement for statement in lowered(define(body)) if isinstance(statement, Loop)]
    assert loop.descending and [carried.name for carried in loop.carried] == ["a"]


@pytest.mark.parametrize(
    "body",
    [
        "tl.load(f32 + pid * n + lanes, lanes < n) / n",
        "for i in range(0, tl.cdiv(n, 16), n):\n    tl.store(i64 + i, tl.load(i64) * (n - 1))",
        "if n > 4 and pid < min(n, 8):\n    tl.store(i32, n // 2 % 3)",
        "m = n\nm -= 4\nm.to(tl.int64) // 2",
    ],
)
def test_common_uses_of_an_argument_do_not_split_on_one(body):
    assert lowered(define(body), where=FROM_ONE)


@pytest.mark.parametrize(
    "body",
    [
        "n.to(tl.int64)",
        "tl.load(bf16) * n",
        "tl.load(i8) + n",
        "(n - 2) // 4",
        "n > 1 and tl.load(f32 + 1) > 0",
        "for i in range(4):\n    n -= 1",
        "for i in range(4, 0, -n):\n    pass",
    ],
)
def test_uses_that_tell_a_constexpr_apart_split_on_one(body):
    with pytest.raises(Split) as caught:
        lowered(define(body), where=FROM_ONE)
    assert caught.value.condition is equal(N, 1) and caught.value.location.line == FIRST_LINE


def test_division_floors_only_where_the_argument_is_a_constexpr():
    kernel = define("tl.store(i32, (n - 3) // 4)")
    stored = [replayed(staged(kernel, where=equal(N, size)), size).accesses[0].values.item() for size in (1, 2)]
    assert stored == [-1, 0]


@pytest.mark.parametrize(
    ("body", "where", "condition"),
    [
        ("pass", (N >= 2) & (N <= 2**32), N < 2**31),
        ("if C > 9:\n    pass", FROM_ONE, N > 9),
        ("tl.arange(0, C)", (N >= 4) & (N <= 8), N <= 4),
        ("tl.arange(0, triton.next_power_of_2(C))", (N >= 5) & (N <= 99), N <= 8),
    ],
)
def test_a_compile_time_question_about_the_sizes_splits_them(body, where, condition):
    with pytest.raises(Split) as caught:
        lowered(define(body), constexpr=N, where=where)
    assert caught.value.condition is condition


def test_one_block_serves_every_size():
    stage = staged(define("tl.store(i32, (C - 8) // 3 + tl.num_programs(0) * n)"), constexpr=N, where=FROM_ONE)
    for size in (1, 2, 7, 30):
        assert replayed(stage, size).accesses[0].values.item() == (size - 8) // 3 + size * size


@pytest.mark.parametrize(
    ("hint", "holds"),
    [
        ("tl.multiple_of(pid * 16, 16)", True),
        ("tl.multiple_of(pid * 8, 16)", False),
        ("tl.multiple_of(pid * 16 + lanes, 16)", True),
        ("tl.multiple_of(lanes + 1, 16)", False),
        ("tl.multiple_of(lanes % 8 + lanes // 8 * 20, 16)", False),
        ("tl.multiple_of(f32 + 4, 16)", True),
        ("tl.multiple_of(f16 + 4, 16)", False),
        ("tl.max_contiguous(lanes % 8 + 3, 8)", True),
        ("tl.max_contiguous(lanes % 8, 16)", False),
        ("tl.max_constancy(lanes // 4, 4)", True),
        ("tl.max_constancy((lanes + 1) // 4, 4)", False),
        ("tl.assume(n > 63)", True),
        ("tl.assume(n > 64)", False),
        ("tl.make_tensor_descriptor(f32, [2, 8], [n // 8, 1], [2, 4]).load([0, 4])", True),
        ("tl.make_tensor_descriptor(f32, [2, 6], [n // 10, 1], [2, 4])", False),
        ("tl.make_tensor_descriptor(f32 + 1, [8], [1], [4])", False),
        ("tl.make_tensor_descriptor(f32, [8], [1], [4]).load([2])", False),
        ("tl.make_tensor_descriptor(f32, [12], [1], [16]).store([0], lanes)", True),
        ("tl.make_tensor_descriptor(f32, [13], [1], [16]).store([0], lanes)", False),
    ],
)
def test_a_promise_is_broken_exactly_when_the_hint_is_false(hint, holds):
    violations = replayed(staged(define(hint)), size=64, pid=1).violations
    assert [violation.statement.primitive for violation in violations] == ([] if holds else [Primitive.PROMISE])


@pytest.mark.parametrize(
    "access",
    [
        "tl.make_tensor_descriptor(f32, [3, 6], [8, 1], [2, 4]).load([2, 4])",
        "p = tl.make_block_ptr(f32, (3, 6), (8, 1), (2, 0), (2, 4), (1, 0))\n"
        "tl.load(p.advance((0, 4)), boundary_check=(0, 1))",
    ],
)
def test_a_window_reads_only_inside_its_tensor(access):
    (load,) = replayed(staged(define(access), release=(3, 6)), size=64).accesses
    assert load.offsets[load.active].tolist() == [20, 21]


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        ("tl.reduce(lanes, 0, larger)", True),
        ("tl.argmax(lanes, 0)", True),
        ("tl.argmax(lanes, 0, tie_break_left=False)", False),
        ("lanes.to(tl.uint32, bitcast=True)", True),
        ("lanes.to(tl.float32, bitcast=True)", False),
        ("lanes.reshape(4, 4, can_reorder=True)", False),
        ("libdevice.expm1(lanes * 1.0)", True),
        ("libdevice.asin(lanes * 1.0)", False),
        (assembly("{ .reg .b64 t; brev.b64 t, $1; cvt.u32.u64 $0, t; }"), False),
    ],
)
def test_a_value_that_is_not_modelled_is_opaque(body, exact):
    assert bool(emitted(body, Primitive.OPAQUE)) != exact


@pytest.mark.parametrize("body", ["tl.reduce(lanes, 0, twice)", "tl.associative_scan(lanes, 0, shifted)"])
def test_a_combiner_that_is_no_plain_fold_is_kept_whole(body):
    assert emitted(body, Primitive.COMBINE) and not emitted(body, Primitive.FOLD)


@pytest.mark.parametrize(
    ("body", "line", "reason"),
    [
        ("f32.to(tl.int64)", 0, "casting a pointer"),
        ("f32.to(tl.pointer_type(tl.int32))", 0, "casting a pointer"),
        ("tl.where(pid > 0, f32, f16)", 0, "either `f32` or `f16`"),
        ("for i in range(4):\n    pass\ntl.store(i32, i)", 2, "variable of the loop"),
        ("i = 0\nfor j in range(4):\n    tl.store(i32, i)\n    for i in range(4):\n        pass", 2, "has ended"),
        ("d = tl.float16\nif pid > 0:\n    d = tl.float32\nlanes.to(d)", 3, "not every path"),
        ("pass\ntl.extra.cuda.smid()", 1, "`cuda.smid` is not modelled"),
        ("with pid:\n    pass", 0, "`with` statement"),
        (assembly("st.global.b32 [$1], $0;"), 0, "may touch memory"),
        (assembly("mov.b32 $0, 0; @p exit;"), 0, "may touch memory"),
        ("x: tl.constexpr = 2 ** 2 ** 40", 0, "grows past"),
    ],
)
def test_what_is_not_modelled_is_refused_at_its_line(body, line, reason):
    with pytest.raises(Unsupported, match=reason) as caught:
        lowered(define(body))
    assert not isinstance(caught.value, Invalid) and caught.value.location.line == FIRST_LINE + line


@pytest.mark.parametrize(("body", "reason"), [("forever(pid)", "calls nest"), ("spin()", "unrolls to more")])
def test_endless_compilation_stops(body, reason):
    with pytest.raises(Unsupported, match=reason):
        lowered(define(body, COMBINERS))


def test_a_variable_that_triton_fails_to_carry_is_not_trusted():
    kernel = define("now = pid\nlast = now\nfor i in range(n):\n    last = now\n    now += 1\ntl.store(i32, last)")
    (carried,) = re.findall(r"iter_args\((.*?)\) ->", str(front_end(kernel, 5)))
    assert carried.count("=") == 1
    with pytest.raises(Unsupported, match="which Triton misses"):
        lowered(kernel)


def test_the_rules_follow_the_release():
    def dtypes(release):
        return [op.result.dtype for op in emitted("tl.maximum(tl.load(bf16), 0.0)", Primitive.MAXIMUM, release=release)]

    assert (dtypes((3, 6)), dtypes((3, 9))) == ([F32], [BF16])
    with pytest.raises(Unsupported, match=r"Triton 4\.0"):
        dtypes((4, 0))


def test_a_builtin_has_one_meaning():
    assert is_modelled("tl.load") and not is_modelled("tl.lode")
    with pytest.raises(ValueError, match="registered twice"):
        builtin("tl.load")(lambda b: None)
