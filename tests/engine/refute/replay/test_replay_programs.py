"""The executor on programs written directly in primitives: taints, violations and lazy memory."""

from itertools import count

import numpy as np
import pytest

from formalera.domains.core.dtypes import BOOL, F16, F32, I32, I64, U32
from formalera.domains.core.primitives import Branch, Carried, Location, Loop, Op, Pointee, Register, While
from formalera.domains.core.primitives import Primitive as P
from formalera.domains.terms import ONE, TRUE, ZERO, const, reals, select, var, within_box
from formalera.engine.ir.plan import Compute, KernelLaunch, Variant, View
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.stage import Stage
from formalera.engine.refute.replay import PATTERNS, Arithmetic, Inconclusive, Inputs, Replay

T, i, j = var("T"), var("i"), var("j")
HOST = Location("host.py", 1)
ROW = np.arange(8)


class Builder:
    """Each operation is on a line of its own, numbered like its result."""

    numbers = count()

    def __init__(self):
        self.block = []

    def register(self, dtype, shape=()):
        return Register(next(self.numbers), dtype, shape)

    def op(self, primitive, *operands, attribute=None, dtype=None, shape=None):
        shape = np.broadcast_shapes(*(r.shape for r in operands)) if shape is None else shape
        result = self.register(dtype or operands[-1].dtype, shape)
        has_result = primitive not in (P.STORE, P.BARRIER, P.PROMISE)
        self.block.append(Op(primitive, result if has_result else None, operands, attribute, line_of(result)))
        return result

    def literal(self, value, dtype=I32):
        return self.op(P.LITERAL, attribute=value, dtype=dtype)

    def lanes(self, n=8):
        return self.op(P.INDEX, dtype=I32, shape=(n,))

    def below(self, a, limit):
        return self.op(P.LESS, a, self.literal(limit, a.dtype), dtype=BOOL)

    def row(self, width=8, lanes=8):
        pid = self.op(P.PROGRAM, attribute=0, dtype=I32)
        return self.op(P.ADD, self.op(P.MULTIPLY, pid, self.literal(width)), self.lanes(lanes))

    def address(self, offset, mask):
        return self.op(P.CAST, offset, dtype=I64), mask or self.literal(True, BOOL)

    def load(self, name, offset, mask=None, *other):
        return self.op(P.LOAD, *self.address(offset, mask), *other, attribute=Pointee(name, name.upper()), dtype=F32)

    def store(self, name, offset, value, mask=None):
        return self.op(P.STORE, *self.address(offset, mask), value, attribute=Pointee(name, name.upper()))

    def stage(self, grid=T):
        variant = Variant("", (grid, ONE, ONE), ())
        return Stage(KernelLaunch("kernel", (variant,), HOST), variant, tuple(self.block))


def line_of(register):
    return Location("kernel.py", register.number)


def view(name):
    return View(name, ZERO, (T, const(8)), (const(8), ONE))


def replay_of(*stages, rows=1, writers=None, layout="contiguous", **options):
    x = Buffer("x", F32, (T, const(8)), layout)
    buffers = {"x": x, **{name: Buffer(name, F32, x.sizes) for name in "yz"}}
    inputs = Inputs(Signature((x,), (T,), TRUE), {T: rows, x.pitch: 11}, PATTERNS[0])
    return Replay(buffers, stages, inputs, writers, **options), inputs


def violations(builder, pid=0, **options):
    return replay_of(builder.stage(), **options)[0].run(0, (pid, 0, 0)).violations


def kinds(builder, **options):
    return [violation.kind for violation in violations(builder, **options)]


def stored(builder, value, **options):
    builder.store("y", builder.lanes(), value)
    return replay_of(builder.stage(), **options)[0].read(view("y"), [0, ROW])


def copy(source, target):
    b = Builder()
    b.store(target, b.row(), b.load(source, b.row()))
    return b.stage()


def test_a_far_row_runs_one_program_of_each_launch():
    def writers(stage, buffer, lo, hi):
        return [(row, 0, 0) for row in range(lo // 8, hi // 8 + 1)]

    replay, inputs = replay_of(copy("x", "z"), copy("z", "y"), rows=200_000, writers=writers)
    indices = [np.array([[199_999], [3]]), ROW]
    assert (replay.read(view("y"), indices).values == inputs.read("x", indices)).all()
    assert set(replay.runs) == {(stage, (row, 0, 0)) for stage in (0, 1) for row in (3, 199_999)}
    with pytest.raises(Inconclusive, match="too many programs"):
        replay_of(copy("x", "y"), rows=9, writers=lambda *query: None)[0].read(view("y"), [4, 0])


def test_a_program_sees_its_own_stores_but_not_those_of_others():
    b = Builder()
    b.store("z", b.row(), b.load("x", b.row()))
    b.op(P.BARRIER, dtype=BOOL)
    b.store("y", b.row(), b.load("z", b.lanes()))
    replay, _ = replay_of(b.stage(), rows=2)
    cells = replay.read(view("y"), [np.arange(2), 0])
    assert cells.undefined.tolist() == [False, True] and not cells.unwritten.any()
    assert cells.origin(1).cause == "uninitialised memory"
    assert [(a.order, a.barriers) for a in replay.run(0, (0, 0, 0)).accesses] == [(0, 0), (1, 0), (2, 1), (3, 1)]


def test_unwritten_cells_and_the_last_writer():
    b = Builder()
    b.store("y", b.lanes(), b.literal(1.0, F32), b.below(b.lanes(), 6))
    last = b.store("y", b.lanes(), b.literal(2.0, F32), b.below(b.lanes(), 2))
    cells = replay_of(b.stage())[0].read(view("y"), [0, ROW])
    assert cells.values[:6].tolist() == [2, 2, 1, 1, 1, 1] and (cells.unwritten == (ROW >= 6)).all()
    assert cells.writer(0) == line_of(last) != cells.writer(2) and cells.writer(7) is None


def test_atomics_of_all_programs_add_to_what_was_there():
    b = Builder()
    b.op(P.ATOMIC, *b.address(b.lanes(), None), b.load("x", b.row()), attribute=(Pointee("y", "Y"), "sum"))
    fill = Stage(Compute("aten.fill_", view("y"), (), (i, j), const(3), HOST))
    replay, inputs = replay_of(fill, b.stage(), rows=5)
    expected = 3 + inputs.read("x", np.indices((5, 8))).sum(0)
    assert replay.read(view("y"), [0, ROW]).values == pytest.approx(expected)
    assert replay_of(b.stage(), rows=5)[0].read(view("y"), [0, ROW]).undefined.all()


def test_a_torch_operation_passes_on_only_the_taints_that_it_uses():
    b = Builder()
    b.store("z", b.lanes(), b.load("x", b.lanes()), b.below(b.lanes(), 5))
    k = var("k")
    prefix = reals.total([k], within_box([k], [j + 1]), reals.read("0", [i, k]))
    formula = select(j < 7, prefix, reals.read("0", [i, j - 7]))
    replay, inputs = replay_of(b.stage(), Stage(Compute("op", view("y"), (view("z"),), (i, j), formula, HOST)))
    cells, x = replay.read(view("y"), [0, ROW]), inputs.read("x", [0, ROW])
    assert np.flatnonzero(cells.undefined).tolist() == [5, 6]
    assert cells.values[~cells.undefined] == pytest.approx([*np.cumsum(x[:5]), x[0]])


def test_a_torch_operation_writes_just_its_view():
    columns = View("y", ONE, (T, const(3)), (const(8), const(2)))
    replay, _ = replay_of(Stage(Compute("aten.sort", columns, (), (i, j), None, HOST)), rows=2)
    cells = replay.read(view("y"), [1, ROW])
    assert np.flatnonzero(cells.unmodelled).tolist() == [1, 3, 5] and (cells.unwritten != cells.unmodelled).all()
    assert cells.origin(1) == (HOST, "aten.sort")


def test_reads_past_the_end_and_between_rows():
    b = Builder()
    b.load("x", b.lanes(16))
    assert violations(b)[0].detail == "program 0, lane 8 reads X[8]; the last element is 7"
    assert kinds(b, rows=2) == []
    assert "reads X[8]; that is between rows" in violations(b, rows=2, layout="strided")[0].detail


def test_a_masked_lane_is_undefined_until_it_is_selected_away():
    b = Builder()
    mask = b.below(b.lanes(), 5)
    x = b.load("x", b.lanes(), mask)
    cells = stored(b, b.op(P.MULTIPLY, x, b.literal(0.0, F32)))
    assert (cells.undefined == (ROW >= 5)).all() and cells.origin(5).location == line_of(x)
    assert stored(b, b.op(P.FOLD, x, attribute=("sum", 0), shape=())).undefined.all()
    assert not stored(b, b.op(P.SELECT, mask, x, b.literal(0.0, F32))).undefined.any()


@pytest.mark.parametrize(
    ("connective", "negated", "expected"), [(P.AND, 0, []), (P.OR, 1, []), (P.OR, 0, ["undefined"])]
)
def test_a_clean_operand_that_decides_hides_a_taint(connective, negated, expected):
    b = Builder()
    mask = b.below(b.lanes(), 5)
    small = b.below(b.load("x", b.lanes(), mask), 0.5)
    b.load("x", b.lanes(), b.op(connective, small, b.op(P.NOT, mask) if negated else mask))
    assert kinds(b) == expected


@pytest.mark.parametrize("dtype", [I32, U32, I64], ids=str)
def test_a_wrap_that_comes_back_is_clean(dtype):
    b = Builder()
    top = b.literal(dtype.limits[1], dtype)
    over = b.op(P.ADD, b.op(P.CAST, b.lanes(), dtype=dtype), top)
    b.load("x", b.op(P.SUBTRACT, over, top))
    assert kinds(b) == []
    b.load("x", b.lanes(), b.below(over, 0))
    (violation,) = violations(b)
    assert (violation.kind, violation.lane, violation.origin) == ("overflow", (1,), line_of(over))


def test_widening_repairs_nothing_and_a_masked_lane_does_no_harm():
    b = Builder()
    wide = b.op(P.CAST, b.op(P.MULTIPLY, b.lanes(), b.literal(2**30)), dtype=I64)
    b.load("x", wide, b.below(b.lanes(), 1))
    assert kinds(b) == []
    b.load("x", wide, b.op(P.EQUAL, b.lanes(), b.literal(4), dtype=BOOL))
    (violation,) = violations(b)
    assert violation.detail.endswith("4294967296 becomes 0")


@pytest.mark.parametrize(
    ("shift", "divisor", "expected"), [(0, 2, []), (1, 2, ["negative-division"]), (0, 0, ["undefined"])]
)
def test_division_in_an_address(shift, divisor, expected):
    b = Builder()
    b.load("x", b.op(P.QUOTIENT, b.op(P.SUBTRACT, b.lanes(), b.literal(shift)), b.literal(divisor)))
    assert kinds(b) == expected


def test_a_false_promise():
    b = Builder()
    b.op(P.PROMISE, b.below(b.lanes(), 8), attribute="tl.assume")
    b.op(P.PROMISE, b.below(b.lanes(), 7), attribute="tl.assume")
    assert [(v.kind, v.lane) for v in violations(b)] == [("false-promise", (7,))]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((0, 9, 4), []), ((9, 0, -1), ["bad-step"]), ((0, 9, 0), ["bad-step"]), ((0, 2**31 - 1, 1024), ["overflow"])],
)
def test_loops_that_do_not_do_what_they_say(bounds, expected):
    b = Builder()
    b.block.append(Loop(b.register(I32), *map(b.literal, bounds), False, (), (), HOST))
    assert kinds(b) == expected


def test_carried_variables_change_all_at_once():
    b = Builder()
    now, after = [b.register(F32), b.register(F32)], [b.register(F32), b.register(F32)]
    carried = tuple(Carried("v", b.literal(k, F32), now[k], now[1 - k], after[k]) for k in (0, 1))
    b.block.append(Loop(b.register(I32), *map(b.literal, (3, 0, -1)), True, carried, (), HOST))
    assert [stored(b, final).values[0] for final in after] == [1, 0]


def test_what_is_not_modelled_proves_nothing():
    b = Builder()
    unknown = b.op(P.OPAQUE, attribute="tl.rand", dtype=I32)
    cells = stored(b, b.op(P.CAST, b.op(P.QUOTIENT, b.lanes(), unknown), dtype=F32))
    assert cells.unmodelled.all() and not cells.undefined.any()
    b.block.append(Branch(b.below(unknown, 1), (), (), (), HOST))
    with pytest.raises(Inconclusive, match=r"tl\.rand"):
        violations(b)


def test_an_endless_loop_spends_the_budget_but_keeps_earlier_violations():
    b = Builder()
    b.block.append(While((), b.literal(True, BOOL), (), (), HOST))
    with pytest.raises(Inconclusive, match="too many operations"):
        violations(b, operations=100)
    first = Builder()
    first.store("y", first.lanes(16), first.literal(1.0, F32))
    first.block += b.block
    replay, _ = replay_of(first.stage(), operations=100)
    assert [violation.kind for violation in replay.run(0, (0, 0, 0)).violations] == ["out-of-bounds"]
    with pytest.raises(Inconclusive):
        replay.read(view("y"), [0, 0])


def test_a_matrix_product_has_the_taints_of_its_rows():
    b = Builder()
    x = b.load("x", b.lanes(64), b.below(b.lanes(64), 60))
    left = b.op(P.RESHAPE, x, shape=(8, 8))
    right = b.op(P.RESHAPE, b.op(P.CAST, b.lanes(64), dtype=F32), shape=(8, 8))
    product = b.op(P.DOT, left, right, shape=(8, 8))
    b.store("y", b.lanes(64), b.op(P.RESHAPE, product, shape=(64,)))
    replay, inputs = replay_of(b.stage(ONE), rows=8)
    grid = np.indices((8, 8))
    cells = replay.read(view("y"), grid)
    assert cells.values[:7] == pytest.approx((inputs.read("x", grid) @ np.arange(64).reshape(8, 8))[:7])
    assert (cells.undefined == (grid[0] == 7)).all()


def test_the_ways_to_read_a_literal():
    def read(value, dtype, mode):
        b = Builder()
        return stored(b, b.literal(value, dtype), arithmetic=Arithmetic(True, mode)).values[0]

    assert read(0.1, F32, "written") == 0.1 and read(0.1, F32, "rounded") == float(np.float32(0.1))
    assert abs(read(0.1, F32, "nudged") / 0.1 - 1) == pytest.approx(1e-6)
    assert read(-0.1, F32, "nudged") == -read(0.1, F32, "nudged") and read(0.5, F32, "nudged") == 0.5
    for mode in ("written", "rounded", "nudged"):
        assert read(1e-8, F16, mode) == 0 and read(-1e9, F16, mode) == -np.inf
