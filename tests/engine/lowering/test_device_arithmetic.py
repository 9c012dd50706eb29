"""From a kernel's source to the accuracy of its operations, and to the replay that computes as the device does."""

import math

import numpy as np
import pytest
import torch
from lowering_harness import define, lowered

from formalera.domains.core.accuracy import accuracy_of, format_of, operand_format, products_of
from formalera.domains.core.dtypes import BF16, F16, F32, F64
from formalera.domains.core.primitives import Primitive as P
from formalera.domains.core.primitives import ops_in
from formalera.engine.refute.replay import Arithmetic
from formalera.engine.refute.replay.device import add_in_turn
from formalera.engine.refute.replay.registers import Registers
from formalera.engine.refute.replay.tiles import Tile

POINTERS = {"float32": "f32", "float64": "f64", "int64": "i64"}
FP8 = "a.to(tl.float8e4nv), b.to(tl.float8e4nv)"


def program(expression, tiles, **options):
    """It loads each of `tiles`, by its name, and ends with the expression's last operation."""
    loads = [f"{name} = tl.load({POINTERS[t.dtype.name]} + tl.zeros({t.shape}, tl.int32))" for name, t in tiles.items()]
    return ops_in(lowered(define("\n".join([*loads, f"result = {expression}"])), **options))


def computed(ops, *tiles, spared=()):
    registers, supply = Registers(Arithmetic(machine=True, spared=frozenset(spared))), iter(tiles)
    with np.errstate(all="ignore"):
        for op in ops:
            if op.primitive not in (P.SCALAR, P.PROGRAM):
                is_loaded = op.primitive is P.LOAD
                registers[op.out] = (Tile(next(supply)) if is_loaded else registers.compute(op)).spread(op.out.shape)
    return registers[ops[-1].out].values


def on_device(expression, dtype=np.float32, constexpr=4, **numbers):
    tiles = {name: np.array([number], dtype) for name, number in numbers.items()}
    return computed(program(expression, tiles, constexpr=constexpr), *tiles.values()).item()


def matrices(rows=64, inner=128):
    return {"a": np.ones((rows, inner), "f"), "b": np.ones((inner, 16), "f"), "c": np.zeros((rows, 16), "f")}


@pytest.mark.parametrize(
    ("expression", "mode", "flushes"),
    [
        ("x / x", "approx", False),
        ("tl.div_rn(x, x)", "rn", False),
        ("tl.sqrt(x)", "approx", True),
        ("tl.sqrt_rn(x)", "rn", False),
        ("libdevice.add_rd(x, x)", "rd", True),
        ("x.to(tl.float8e5, 'rtz')", "rz", False),
        ("x.to(tl.float64) / x", "rn", False),
        ("tl.atomic_add(f32, tl.sum(x))", "rn", True),
    ],
)
def test_an_operation_has_the_rounding_of_its_instruction(expression, mode, flushes):
    accuracy = accuracy_of(program(expression, {"x": np.ones(1, "f")})[-1])
    assert (accuracy.mode, accuracy.flushes) == (mode, flushes)


def test_an_unrolled_loop_keeps_each_routine():
    ops = ops_in(lowered(define("x = tl.load(f32)\nfor _ in range(2):\n    x = tl.fma(x, x, x)")), P.MULTIPLY)
    assert [accuracy_of(op).relative for op in ops] == [0, 0]


@pytest.mark.parametrize(
    ("expression", "options", "expected"),
    [
        (f"tl.dot({FP8}, c)", {}, ("f22", 128, "f22", 128)),
        (f"c + tl.dot({FP8})", {}, ("f22", 128, "f32", 1)),
        (f"tl.dot({FP8}, c, max_num_imprecise_acc=32)", {}, ("f22", 32, "f32", 1)),
        (f"tl.dot({FP8}, c, max_num_imprecise_acc=0)", {}, ("f32", 128, "f32", 128)),
        (f"tl.dot({FP8}, c)", {"num_warps": 2}, ("f32", 128, "f32", 128)),
        (f"c + tl.dot({FP8})", {"capability": 89}, ("f22", 128, "f22", 128)),
        ("c + tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))", {}, ("f32", 128, "f32", 128)),
        ("tl.dot(a, b, c, input_precision='tf32x3')", {}, ("f32", 128, "f32", 1)),
    ],
)
def test_where_a_matrix_product_is_summed(expression, options, expected):
    *_, dot, add = program(expression, matrices(), **options)
    assert (format_of(dot).name, products_of(dot), format_of(add).name, products_of(add)) == expected


@pytest.mark.parametrize(
    ("expression", "exactly"),
    [
        ("x / y", lambda x, y: x / y),
        ("tl.exp(x)", lambda x, y: torch.exp(x)),
        ("libdevice.fast_sinf(x)", lambda x, y: torch.sin(x)),
        ("libdevice.fast_logf(x)", lambda x, y: torch.log(x)),
        ("libdevice.tan(x)", lambda x, y: torch.tan(x)),
        ("libdevice.erfc(y)", lambda x, y: torch.erfc(y)),
        ("libdevice.pow(x, 7)", lambda x, y: x**7),
        ("libdevice.pow(x, -3)", lambda x, y: x**-3),
        ("libdevice.pow(x, y)", lambda x, y: x**y),
        ("tl.fma(x, y, -x * 4)", lambda x, y: x * y - 4 * x),
    ],
)
def test_the_replay_is_within_the_table(expression, exactly):
    x, y = np.random.default_rng(0).uniform(0.01, [[80], [9]], (2, 1024)).astype("f")
    ops = program(expression, {"x": x, "y": y})
    accuracy = accuracy_of([op for op in ops if op.primitive in (P.ADD, P.SUBTRACT, P.MULTIPLY, P.DIVIDE, P.MATH)][-1])
    exact = exactly(*(torch.tensor(part).double() for part in (x, y))).numpy()
    slope = exact if "exp" in expression else "sin" in expression
    bound = accuracy.relative * np.abs(exact) + accuracy.absolute + accuracy.argument * x * slope
    assert (np.abs(computed(ops, x, y) - exact) <= bound * F32.roundoff).all()


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("x / x", 41, 1 - 2**-24),
        ("tl.div_rn(x, x)", 41, 1),
        ("x / x", 2.0**127, 1),
        ("libdevice.fast_dividef(x, x)", 2.0**127, 0),
        ("tl.sqrt(x)", 2.0**-140, 0),
        ("tl.sqrt_rn(x)", 2.0**-140, 2.0**-70),
        ("libdevice.fast_sinf(x)", 1e8, 0),
        ("libdevice.fast_sinf(x)", 1e-7, 0),
        ("libdevice.add_rz(x, -1e-30)", 1, 1 - 2**-24),
        ("libdevice.add_ru(x, 1e-30)", 1, 1 + 2**-23),
        ("libdevice.mul_rd(x, x)", 1e30, F32.largest),
        ("tl.fma(x, x, -(x * x))", 1 + 2**-20, 2**-40),
        ("x.to(tl.float8e5, 'rtz')", -1.24, -1),
        ("x.to(tl.float16, 'rtz')", 1e6, 65504),
        ("x.to(tl.float8e5)", math.inf, 57344),
    ],
)
def test_single_values(expression, x, expected):
    assert on_device(expression, x=x) == expected


def test_a_float_argument_is_single_and_a_constexpr_is_not():
    single = float(np.float32(0.1))
    x = {"x": np.ones(1)}
    *_, cast, _ = ops = program("x * n", x, n=0.1)
    (literal,) = (op for op in ops if op.result is cast.operands[0])
    assert (literal.primitive, literal.out.dtype, cast.primitive, cast.out.dtype) == (P.LITERAL, F32, P.CAST, F64)
    assert computed(ops, *x.values()) == single
    assert on_device("x * 0.1", np.float64, x=1) == on_device("x * C", np.float64, constexpr=0.1, x=1) == 0.1


@pytest.mark.parametrize(("x", "expected"), [(2**24 + 1, 2**24), (2**60 + 2**36 + 1, 2**60 + 2**37)])
def test_a_large_integer_is_rounded_once(x, expected):
    assert on_device("x.to(tl.float32)", np.int64, x=x) == expected


@pytest.mark.parametrize(("precision", "kept"), [("tf32", 0), ("bf16x3", 2**-11), ("ieee", 2**-11 + 2**-21)])
def test_a_product_cuts_its_operands_unless_it_is_spared(precision, kept):
    tiles = {**matrices(16, 16), "b": np.eye(16, dtype="f")}
    tiles["a"] += 2**-11 + 2**-21
    ops = program(f"tl.dot(a, b, c, input_precision={precision!r})", tiles)
    assert getattr(operand_format(ops[-2]), "name", "ieee") == precision
    assert (computed(ops, *tiles.values()) == 1 + kept).all()
    assert (computed(ops, *tiles.values(), spared=ops[-2:-1]) == tiles["a"]).all()


@pytest.mark.parametrize(("limit", "gain"), [(None, 0), (32, 128)])
def test_the_short_accumulator_stops_growing(limit, gain):
    tiles = matrices()
    tiles["c"] += 2**14
    ops = program(f"tl.dot({FP8}, c, max_num_imprecise_acc={limit})", tiles)
    assert (computed(ops, *tiles.values()) == 2**14 + gain).all()


@pytest.mark.parametrize(("dtype", "theirs"), [(F16, torch.float16), (BF16, torch.bfloat16), (F32, torch.float32)])
def test_atomics_to_one_cell_are_rounded_in_turn(dtype, theirs):
    addends = (100 * torch.rand(600, generator=torch.Generator().manual_seed(0))).to(theirs)
    expected, cells = torch.zeros(2, dtype=theirs), np.zeros(2, "f")
    for pair in addends.reshape(-1, 2):
        expected += pair
    add_in_turn(dtype, cells, np.arange(600) % 2, addends.float().numpy())
    assert cells.tolist() == expected.tolist()
