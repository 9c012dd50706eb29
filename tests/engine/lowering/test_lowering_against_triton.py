"""The lowering accepts, rejects and types code as the installed Triton's front end does."""

import itertools
import random

import pytest
from lowering_harness import POINTERS, disagreement

pytestmark = pytest.mark.filterwarnings("ignore")

TILES = [f"tl.load({name} + lanes)" for name in POINTERS]
SCALARS = ["3", "-3", "300", "2**31", "2**40", "True", "0.5", "1e-50", "n", "C"]
FORMS = [f"({{}}) {symbol} ({{}})" for symbol in ("+", "-", "*", "/", "//", "%", ">>", "&", "<", "!=")] + [
    "tl.maximum({}, {})",
    "tl.where(lanes < 3, {}, {})",
    "tl.clamp({0}, {1}, {1})",
    "tl.cdiv({}, {})",
    "min({}, {})",
]

HELPERS = """
@triton.jit
def add(a, b):
    return a + b
@triton.jit
def halved(x, by=2):
    return x // by
@triton.jit
def sign(x):
    if x < 0:
        return -1
    return 1
@triton.jit
def same(x):
    if x < 0:
        return 1
    return 1
@triton.jit
def mixed(x, flag: tl.constexpr):
    if flag:
        return x
    return x.to(tl.float32)
@triton.jit
def pair(a, b, c, d):
    return a * c, b * c + d
@triton.constexpr_function
def bits(k):
    count = 0
    while k > 0:
        k //= 2
        count += 1
    return count
"""

EXPRESSIONS = """
-7 // 2; -7 % 2; (n - 8) // 2; (n - 8) % 3; (C - 8) // 2; n * 2 + 1; 1 / n; n ** 2; C ** 2; -n; ~n; not n; ~(n > 1)
n.to(tl.int64); tl.cast(n, tl.int64); tl.load(bf16) * n; tl.load(i8) + n; tl.load(u32) // n; n << 31; n * 2**30 * 4
n > 1 and pid > 0; n > 1 and lanes > 0; n > 1 or C > 3; n and pid > 0; pid and pid; lanes < 2 and lanes > 0; 1 < pid < 4
(n > 1) + (n > 0); (2 if n > 1 else -3) // 2; pid if n > 1 else 2.0; 1 if C > 3 else 2.0; min(n, 4); max(C, 4) - 9
tl.arange(0, n); tl.arange(0, C); tl.arange(0, triton.next_power_of_2(C)); tl.arange(2, 6); tl.arange(-2, 2)
tl.cdiv(C, 2); tl.cdiv(n, 2); triton.cdiv(C, 2); triton.cdiv(pid, 2); bits(C); halved(-7); halved(x=n - 8, by=3)
sign(pid); sign(n); same(pid); mixed(pid, True); add(1); add(1, 2, 3); int(C / 1 > 0) if C < 0 else float('inf')
f32 + lanes; lanes + f32; f32 - lanes; lanes - f32; f32 + 0.5; f32 + f32; f32 * 2; f32 is None; f32[None]
tl.load(f32, lanes < n); tl.load(f32 + lanes[:, None], lanes < n); tl.load(f32 + lanes, other=0.0); tl.load(i1 + lanes)
tl.load(f32 + lanes, lanes); tl.load(f32 + lanes, masks=None); tl.where(lanes > 0, f32, f32 + 1)
tl.atomic_add(f16 + lanes, 1.0); tl.atomic_max(f16, 1.0); tl.atomic_add(i8, 1); tl.atomic_cas(i32, 0, 1)
lanes[:, None] + lanes; lanes[None]; lanes[0]; lanes + tl.arange(0, 8); lanes.T; (lanes[:, None] + lanes[None, :]).T
lanes.reshape(2, 8).trans(); tl.reshape(lanes, (3, 5)); tl.permute(lanes.reshape(2, 2, 4), 2, 0, 1); lanes.ravel()
tl.expand_dims(lanes, (0, -1)); tl.broadcast_to(lanes, (2, 16)); pid.broadcast_to(2, 4)
tl.zeros((2**11, 2**10), tl.int8); tl.zeros_like(lanes)
tl.join(lanes, pid); tl.split(lanes.reshape(8, 2))[1]; tl.interleave(lanes, lanes); tl.cat(lanes, lanes); lanes.flip(0)
tl.gather(lanes * 1.0, tl.arange(0, 4), 0); tl.full((4,), 1.5, tl.int32); tl.full([4], n, tl.float16)
lanes.dtype.is_int_signed(); f16.dtype.element_ty.primitive_bitwidth; lanes.type.shape[0]; len(lanes.shape); lanes.numel
lanes.to(f16.type.element_ty); (f16 + lanes).type.element_ty == f16.dtype; lanes.dtype is tl.int32; lanes.dtype.name
lanes.to(tl.float32, bitcast=True); lanes.to(tl.float16, bitcast=True); (lanes * 1.0).to(tl.float16, 'rtz')
tl.sum(lanes[:, None] + lanes, 1, True); tl.sum(lanes[:, None] + lanes); tl.sum(lanes, 1); tl.max(lanes, 0, True)[1]
tl.reduce(lanes, 0, add); tl.associative_scan((lanes, lanes), 0, pair)[1]; tl.softmax(lanes.reshape(2, 8) * 1.0, 1)
tl.rand(1, lanes); tl.randint(n, lanes); tl.randn4x(1, lanes)[3]; tl.histogram(lanes, 4); tl.umulhi(lanes, 3)
libdevice.pow(lanes * 1.0, 2); libdevice.pow(lanes, 2); libdevice.isnan(lanes * 1.0); libdevice.atan2(1.0, lanes * 1.0)
tl.multiple_of(pid, 4); tl.multiple_of(lanes, (4, 4)); tl.max_contiguous(lanes, 16); math.sqrt(2.0); 1 in (1, 2)
tl.swizzle2d(pid, pid, n, n, 2)[0]; isinstance(C, int); [k + 1 for k in (1, 2)][1]; (1, 2) == (1, 2); 1 // 0; abs(-1)
tl.make_tensor_descriptor(f32, [n, 64], [64, 1], [8, 16]).load([pid, 0])
tl.make_tensor_descriptor(f32, [n, 64], [64, n], [8, 16]).load([pid, 0])
tl.make_tensor_descriptor(f32, [n, 64], [64, 1], [8, 2]).load([pid, 0])
tl.load(tl.make_block_ptr(f16, (n, n), (n, 1), (pid, 0), (8, 4), (1, 0)).advance((0, 4)), boundary_check=(0, 1))
tl.inline_asm_elementwise('ex2.approx.f32 $0, $1;', '=f,f', [lanes * 1.0], tl.float32, True, 1)
"""

OF_EACH_DTYPE = """
tl.sum({0}); tl.max({0}); tl.min({0}, 0, True)[0]; tl.cumsum({0}); tl.cumprod({0}); tl.abs({0}); -{0}; ~{0}; not {0}
tl.exp({0}); tl.sigmoid({0}); libdevice.tanh({0}); tl.fma({0}, 2.0, {0}); tl.topk({0}, 4); tl.sort({0})
tl.dot({0}[:, None].broadcast_to(16, 16), {0}[None, :].broadcast_to(16, 16))
"""

PROGRAMS = [
    "a = -7\nr = a // 2",
    "a: tl.constexpr = -7\nr: tl.constexpr = a // 2",
    "a: tl.constexpr\na = -7\nr: tl.constexpr = a // 2",
    "a = 1\na: tl.constexpr = 2\nr = a",
    "a, b = 1, 2.0\nr = a + b",
    "a = b = 1\nr = a",
    "r = 'text'",
    "d = tl.float16\nr = lanes.to(d)",
    "s = lanes.shape\nr = tl.zeros(s, tl.int32)",
    "if pid > 0:\n    r = 1",
    "if pid > 0:\n    r = 1\nelse:\n    r = 2",
    "if pid > 0:\n    r = 1\nelse:\n    r = 2.0",
    "r = 1\nif pid > 0:\n    r = lanes",
    "r = f32\nif pid > 0:\n    r += 1",
    "if lanes > 0:\n    pass\nr = 1",
    "if n > 1:\n    r = 1\nelse:\n    r = 2.0",
    "if pid > 0:\n    n = n + 1\nr = n",
    "if pid > 0:\n    C = 3\nr = 1",
    "if C > 3:\n    r = 1\nelse:\n    r = 2.0",
    "r = 1\nif pid > 0:\n    if C > 3:\n        return\n    r = 2",
    "if pid > 0:\n    if C > 3:\n        return\n    r = 2\nelse:\n    r = 3",
    "if C > 3:\n    return\nr = lanes[0]",
    "r = 0\nfor i in range(n):\n    r += i",
    "r = 0\nfor i in range(n):\n    r += 0.5",
    "r = 0.0\nfor i in range(n):\n    r += lanes",
    "r = 0\nfor i in range(n):\n    if C > 3:\n        r += i",
    "r = tl.load(i64)\nfor i in range(r):\n    r = i",
    "r = tl.load(u32)\nfor i in range(r, 0, -1):\n    r = i",
    "r = 0\nfor i in tl.range(0, 8, n, num_stages=2):\n    for j in range(i):\n        r += j",
    "for i in range(4):\n    r = i",
    "for i in range(4):\n    n -= 1\nr = n",
    "for i in range(0.5):\n    pass\nr = 1",
    "for i in range(4):\n    if i > 2:\n        return\nr = 1",
    "_ = 1\nfor i in range(4):\n    _, b = lanes, 1\nr = 1",
    "for _ in range(4):\n    for _ in range(n):\n        pass\nr = 1",
    "r = (1, f32)\nfor i in range(4):\n    r = (r[0], r[1] + 1)\nr = r[1]",
    "for i in tl.static_range(3):\n    r = lanes + i",
    "for i in tl.static_range(1, 7, 2):\n    pass\nr: tl.constexpr = i",
    "for i in tl.static_range(2):\n    r: tl.constexpr = i",
    "for i in tl.static_range(n):\n    r = i",
    "r = 0\nk = 1\nwhile r < n:\n    r += k\n    if C < 0:\n        k = 2",
    "r = 0\nwhile True:\n    r += 1",
    "tl.store(f32 + lanes[:, None], lanes)\nr = 1",
    "tl.store(i8 + lanes, 0.5, lanes < n)\nr = 1",
    "tl.static_assert(C > 3)\nr = 1",
    "assert pid < 0, f'{C} is small'\nr = 1",
    "p = tl.make_block_ptr(f16, (n,), (1,), (0,), (16,), (0,))\ntl.store(p, lanes * 1.0)\nr = 1",
    "p = tl.make_block_ptr(f16, (n,), (1,), (0,), (16,), (0,))\nr = tl.load(p)\n"
    "for i in range(n):\n    tl.store(p, lanes.to(p.dtype.element_ty))\n    p = tl.advance(p, (16,))",
]


def listed(text):
    return [part for line in text.strip().splitlines() for part in ([line] if "asm" in line else line.split("; "))]


def disagreements(expressions, sizes=(5,)):
    found = (disagreement(f"tl.static_print({e})", HELPERS, size) for e in expressions for size in sizes)
    return [text for text in found if text]


@pytest.mark.parametrize("form", FORMS)
def test_promotion(form):
    pairs = [pair for pair in itertools.product(TILES + SCALARS, repeat=2) if set(pair) & set(TILES)]
    assert disagreements(form.format(*pair) for pair in random.Random(form).sample(pairs, 20)) == []


@pytest.mark.parametrize("form", listed(OF_EACH_DTYPE))
def test_builtins_on_each_dtype(form):
    assert disagreements(form.format(tile) for tile in TILES) == []


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=lambda line: line[:30])
def test_expressions(line):
    assert disagreements(listed(line), sizes=(1, 5)) == []


def test_an_argument_is_as_wide_as_its_value():
    assert disagreements(["n", "n + pid", "C + pid", "tl.expand_dims(C, 0)"], sizes=(2**31 - 1, 2**31, 2**32)) == []


@pytest.mark.parametrize("body", PROGRAMS)
@pytest.mark.parametrize("size", [1, 5])
def test_statements(body, size):
    assert disagreement(f"{body}\ntl.static_print(r)", HELPERS, size) is None
