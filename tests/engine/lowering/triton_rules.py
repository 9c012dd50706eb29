"""A kernel for each rule of compiled Triton that the lowering models."""

from itertools import product
from math import inf

from triton_case import exact, real

INTEGERS = [
    exact("runtime division truncates", "x // y", "x % y", "x // -y", "x % -y", "x // 4", "x % 4", y="i32 1 9"),
    exact("compile-time division floors", "-7 // 2", "-7 % 2", "7 // -2", "7 % -2"),
    exact("assignment makes a value runtime", "r // 2", "r % 2", setup="r = -7"),
    exact("a constexpr annotation keeps it", "c // 2", "c % 2", setup="c: tl.constexpr = -7", expected=(-4, 1)),
    exact(
        "a literal stays compile-time in a call",
        "half(-7)",
        "half(-s)",
        helpers="""
        @triton.jit
        def half(v):
            return v // 2
        """,
        expected=(-4, -3),
    ),
    exact("cdiv is no ceiling below zero", "tl.cdiv(x, 4)", "tl.cdiv(x, y)", "tl.cdiv(n, 100)", y="i32 1 9"),
    exact("cdiv overflows", "tl.cdiv(s, 16)", s="2**31 - 3"),
    *(
        exact(f"{dtype} wraps", "x + y", "x - y", "x * y", "-x", "x * x * y + 1", x=f"{dtype} {least} {greatest}")
        for dtype, least, greatest in [
            ("i8", -128, 127),
            ("u8", 0, 255),
            ("i16", -(2**15), 2**15 - 1),
            ("i32", -(2**31), 2**31 - 1),
            ("u32", 0, 2**32 - 1),
            ("i64", -(2**63), 2**63 - 1),
        ]
    ),
    exact("lanes and program ids are i32", "i * 2**30", "(tl.program_id(0) + tl.num_programs(0) * 3) * 2**30"),
    exact("a later i64 repairs nothing", "i * 2**30 + x.to(tl.int64)", "i.to(tl.int64) * 2**30 + x"),
    exact("a literal takes the tensor's type", "x + 100", "x * 3", "100 - x", x="i8 -128 127"),
    exact(
        "a literal alone takes the first type that fits",
        "p + p",
        "q + q",
        "r + r",
        setup="p = 2**31 - 1\nq = 2**31\nr = 2**32",
    ),
    exact("a small argument is i32", "s * s", "s + s", s="2**31 - 1"),
    exact("an argument of 2**31 is i64", "s + s", "-s", s="2**31", expected=(2**32, -(2**31))),
    exact("a size is i32", "n * n * n * n + n"),
    exact("an annotation fixes the width", "s * s", s="2**20", parameter="s: tl.int64", expected=(2**40,)),
    exact("an argument of 1 is a constexpr", "(s - 8) // 2", s="1", expected=(-4,)),
    exact("an argument of 2 is not", "(s - 9) // 2", s="2"),
    exact("None is a constexpr", "x + 1 if s is None else x", s="None"),
    exact("bitwise", "x & y", "x | y", "x ^ y", "~x", "x & 15", "x & -16"),
    exact("shifts", "x << y", "x >> y", "x.to(tl.uint32) >> y.to(tl.uint32)", "1 << y", y="i32 0 31"),
    exact("comparisons", "x < y", "x <= y", "x > y", "x >= y", "x == y", "x != y", x="i32 -2 2"),
    exact("a chained comparison", "-5 < x < y", since=(3, 9), reference=("(-5 < x) & (x < y)",)),
]

TYPES = ["int1", "int8", "uint8", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64"]
TYPE_CODE = (
    "@triton.jit\ndef code(v):\n    found = -1\n"
    + "".join(f"    if v.dtype == tl.{name}:\n        found = {k}\n" for k, name in enumerate(TYPES))
    + "    return found\n"
)


def types_of(name, form, pairs, **options):
    """Stores the type of `form` for each pair of operand types, since the reals hide it."""
    casts = [f"{name} = tl.full((2,), 1, tl.float32).to(tl.{name})" for name in TYPES]
    stores = [f"tl.store(OUT + {k}, code({form.format(*pair)}))" for k, pair in enumerate(pairs)]
    return exact(f"the type of {name}", setup="\n".join(casts + stores), helpers=TYPE_CODE, **options)


FLOATS, SIGNED = TYPES[6:], ["int8", "int32", "int64"]
PROMOTION = [
    types_of("a sum", "{} + {}", product(TYPES, repeat=2)),
    types_of("a quotient", "{} / {}", product(SIGNED + FLOATS, repeat=2)),
    types_of("a remainder", "{} % {}", product(SIGNED + FLOATS, repeat=2)),
    types_of("a maximum", "tl.maximum({}, {})", product(TYPES[3:], repeat=2)),
    types_of("a choice", "tl.where(int1, {}, {})", product(TYPES[2:], repeat=2)),
    types_of("a product with a literal", "{} * {}", product(TYPES, ["1", "2.0", "True"])),
    types_of("a maximum with a literal", "tl.maximum({}, {})", product(TYPES[1:], ["1", "2.0"])),
    types_of("a reduction", "tl.{1}({0}, 0)", product(TYPES[1:], ["sum", "max", "min", "cumsum"])),
    exact("unsigned wins a comparison", "x < y", "x + y", y="u32 0 50"),
    exact("the wider type wins", "x * y", x="i8 -128 127", y="i16 -30000 30000"),
    exact("bools add in one bit", "(i < 2) + (i < 1)", "(i < 2) + 1", expected=([0, 1, 0], [2, 2, 1])),
    exact("bool logic", "p & q", "p | q", "p ^ q", "~p", "p == q", "p != q", setup="p = x > 0\nq = y > 0"),
    real("true division of integers", "x / y", "x / 4", "s / 2", x="i64 -50 50", y="i64 1 9"),
    real("a mask times a float", "(x > 0) * y", "x + i"),
    real("a literal overflows beside f16", "tl.where(i < 1, x * 0, -1e9)", x="f16", expected=([0, -inf],)),
    real("a literal underflows beside f16", "(x * 0 + 1) * 1e-10 * 1e4 * 1e4", x="f16", expected=(0,)),
    real("an assigned literal is f32", "(x * 0 + 1) * z * 1e8", setup="z = 1e-10", x="f16", expected=(0.01,)),
    real("a literal outside f32 is f64", "z * 1e-300", setup="z = 1e300", expected=(1,)),
    real("a float argument", "x * s", "s + 1", s="0.3"),
    real("a float that the host computes from a size", "x * s", s="1 / x.shape[0] ** 0.5"),
    exact("float to integer truncates", "x.to(tl.int32)", "x.to(tl.int8)", "tl.cast(x * 3, tl.int64)", x="f32 -9 9"),
    exact("integers narrow by dropping bits", "x.to(tl.int8)", "x.to(tl.uint8)", "x.to(tl.uint32)", x="i32 -9999 9999"),
    exact("integers widen by their own sign", "x.to(tl.int64)", "y.to(tl.int32)", x="i8 -128 127", y="u8 0 255"),
    exact("a cast to bool tests for zero", "(x * 2).to(tl.int1)", "(x * 0.25).to(tl.int1)", x="i32 -1 1"),
    real("float casts", "x.to(tl.float32)", "y.to(tl.float32)", "y.to(tl.float16)", x="bf16", y="f16"),
    real(
        "integers become floats",
        "x.to(tl.float32)",
        "x.to(tl.uint32).to(tl.float64)",
        "(x > 0).to(tl.float32)",
        x="i32",
    ),
    real("infinities", "x / 0.0", "1 / (x - x + float('inf'))", "tl.exp(x - float('inf'))", "x * 0 * float('inf')"),
    exact("a literal in a comparison is f16", "x * 0 < 1e-10", x="f16", since=(3, 9), expected=(0,)),
    exact("a literal in a comparison is f32", "x * 0 < 1e-10", x="f16", before=(3, 9), expected=(1,)),
    exact("NaN compares false", "q < x", "q >= x", "q == q", "q != q", setup="q = x * float('nan')", x="f32"),
]

MEMORY = [
    real("other fills masked lanes", "tl.load(X + i, i < 5, -1.5)", "tl.load(X + i, mask=i < s, other=y)"),
    exact("other is cast to the element type", "tl.load(X + i, mask=i < 5, other=2.75)"),
    real("a masked lane may point anywhere", "tl.load(X + i * 100 - 100, mask=(i > 0) & (i < 4), other=0)"),
    real("where hides a masked lane", "tl.where(i < 5, tl.load(X + i, mask=i < 5), 0)"),
    real("a load broadcasts to its mask", "tl.load(X + i[None, :], mask=i[:, None] < 3, other=0)"),
    real("scalar loads", "tl.load(X + 3)", "tl.load(X + s, mask=s < 5, other=2)", "tl.load(X)"),
    real("pointer arithmetic", "tl.load(X + 40 - i)", "tl.load(i + X + 2)", "tl.load(p + i)", setup="p = X\np += 16"),
    real("a loaded index", "tl.load(X + y)", y="i64 0 255"),
    real("an unsigned offset is zero-extended", "tl.load(X + y)", y="u8 128 255"),
    real("an offset that wraps and comes back", "tl.load(X + (i + 2147483647 - 2147483647))"),
    real("a chosen pointer", "tl.load(tl.where(i < 4, X + i, X + 2 * i))"),
    real(
        "cache hints change nothing",
        "tl.load(X + i, eviction_policy='evict_last')",
        "tl.load(X + i, cache_modifier='.cg')",
    ),
    real("a masked store", setup="tl.store(OUT + i * 2, x, mask=i % 3 == 0)"),
    real(
        "a store broadcasts its value", setup="tl.store(OUT + i[:, None] * 16 + i[None, :], x[:, None], i[None, :] < 3)"
    ),
    exact("a store casts float to integer", setup="tl.store(OUT + i, x * 9)", x="f32", out="i32"),
    exact("a store narrows", setup="tl.store(OUT + i, x * 99)", out="i8"),
    exact("bool tensors", setup="tl.store(OUT + i, x & ~y)", x="bool", out="bool"),
    exact("an integer through a bool pointer", setup="tl.store(OUT + i, i * 256)", out="bool", since=(3, 9)),
    real(
        "a reload after a barrier",
        setup="tl.store(OUT + i, x)\ntl.debug_barrier()\ntl.store(OUT + 16 + i, tl.load(OUT + 15 - i))",
    ),
    real("the element type", "x.to(X.dtype.element_ty)", "tl.zeros((2,), OUT.type.element_ty) + 1"),
    exact("atomic add", setup="tl.atomic_add(OUT + i % 3, x + tl.program_id(0), mask=i < 13)", grid="(12,)", out="i32"),
    real(
        "float atomic add",
        setup="tl.atomic_add(OUT, tl.load(X + tl.program_id(0)), sem='relaxed')",
        grid="(40,)",
        out="f32",
    ),
    exact("atomic max", setup="tl.atomic_max(OUT + i, x * tl.program_id(0))", grid="(3,)", out="i32"),
    exact("atomic min", setup="tl.atomic_min(OUT + i, x * tl.program_id(0))", grid="(3,)", out="i32"),
    real("float atomic max", setup="tl.atomic_max(OUT + i, x * tl.program_id(0))", grid="(3,)", out="f32"),
    exact(
        "atomic or and xor",
        setup="tl.atomic_or(OUT + i % 2, x & 77)\ntl.atomic_xor(OUT + 2, tl.program_id(0))",
        grid="(3,)",
        out="i32",
    ),
    exact("atomic and", setup="tl.store(OUT + i, x)\ntl.debug_barrier()\ntl.atomic_and(OUT + i, y)", out="i32"),
    exact("the low byte through a bool pointer", setup="tl.store(OUT + i, i * 256 + i % 2)", out="bool", before=(3, 9)),
    exact(
        "three grid axes",
        setup="""
        p, q, r = tl.program_id(0), tl.program_id(1), tl.program_id(axis=2)
        tl.store(OUT + (p * tl.num_programs(1) + q) * tl.num_programs(2) + r, 1 + p + 10 * q + 100 * r)
        """,
        grid="(2, 3, 4)",
    ),
    exact(
        "a grid from the arguments",
        setup="tl.store(OUT + tl.program_id(0), 1)",
        grid="lambda m: (triton.cdiv(m['n'], m['s']),)",
    ),
    exact("an empty grid", "x", grid="(0,)"),
]

WINDOWS = [
    real(
        "block pointers test just the listed dimensions",
        "tl.load(p, boundary_check=(0, 1), padding_option='zero')",
        "tl.load(p.advance((-9, -2)), boundary_check=(0,), padding_option='nan')",
        setup="p = tl.make_block_ptr(X, (10, 12), (16, 1), (8, 6), (4, 8), (1, 0))",
        before=(3, 9),
    ),
    real(
        "a block pointer advances in a loop",
        setup="""
        p = tl.make_block_ptr(OUT, (s * 5,), (2,), (0,), (16,), (0,))
        for k in range(3):
            tl.store(p, (x + k).to(tl.float64), boundary_check=(0,))
            p = tl.advance(p, (16,))
        """,
        before=(3, 9),
    ),
    real(
        "descriptors pad loads and clip stores",
        "d.load([8, 8])",
        "tl.load_tensor_descriptor(d, [-2, 0])",
        "e.load([8, 8])",
        setup="""
        d = tl.make_tensor_descriptor(X, [10, 12], [16, 1], [4, 8])
        e = tl.make_tensor_descriptor(X, [10, 12], [16, 1], [4, 8], padding_option="nan")
        tl.make_tensor_descriptor(OUT + 128, [3, 12], [16, 1], [4, 8]).store([1, 8], d.load([0, 0]))
        """,
        out="f32",
    ),
]

CONTROL = [
    exact(
        "and and or work lane by lane",
        "(i < 3) and (i > 0)",
        "(i < 1) or (i == 2)",
        expected=([0, 1, 1, 0], [1, 0, 1, 0]),
    ),
    exact("scalar logic", "s > 3 and n > 3", "s > 9 or n < 3", "not (s > 9)"),
    exact("compile-time operands short-circuit", "False and missing", "True or missing", expected=(0, 1)),
    exact("a ternary is a branch", "tl.load(X + 999999) if s > 9 else tl.load(X + 1)", "x if s < 9 else y"),
    exact(
        "branches on a size and on data",
        "r",
        "q",
        setup="""
        r = x
        if n < 100:
            r = x + 1
        elif tl.load(X) > tl.load(Y):
            r = x + 2
        else:
            r = y
        if s % 2:
            q = x
        else:
            q = y
        """,
    ),
    exact("a dead arm is not compiled", "x", setup="if x.dtype == tl.float32:\n    x = tl.exp(missing)"),
    exact(
        "early return",
        setup="""
        p = tl.program_id(0)
        tl.store(OUT + p, 1)
        if p >= 2:
            if p % 2 == 0:
                return
            tl.store(OUT + 16 + p, 2)
        tl.store(OUT + 32 + p, 3)
        """,
        grid="(6,)",
    ),
    exact(
        "calls",
        "p",
        "q",
        "sign(s)",
        "sign(-s)",
        "sign(s - 7)",
        helpers="""
        @triton.jit
        def both(u, v, SCALE: tl.constexpr = 2):
            u += 1
            return u * SCALE, v

        @triton.jit
        def sign(v):
            if v > 0:
                return v // v
            if v < 0:
                return v // -v
            return v
        """,
        setup="p, q = both(x, v=y)\nq, p = both(p + x, q, SCALE=3)",
    ),
    exact(
        "globals",
        "x * WIDTH",
        "x + doubled(WIDTH)",
        helpers="""
        WIDTH = tl.constexpr(5)

        @triton.constexpr_function
        def doubled(v):
            return 2 * v
        """,
    ),
    real("compile-time Python", "x * math.sqrt(2.0)", "x * 2**-3", "min(3, 4) + max(1, 2)", "len(a.shape) + int(2.5)"),
    exact("min and max of runtime values", "min(s, n)", "max(s, 9)", "min(s, n, 3)"),
    exact("tuples", "t[0] - t[1]", "p", setup="t = (x, y)\np, q = t\np, q = q, p"),
    real(
        "a loop with a bumped pointer",
        "total",
        setup="""
        total = tl.zeros((16,), tl.float32)
        p = X + i
        for k in range(0, n - 5, 16):
            total += tl.load(p, mask=k + i < n - 5, other=0.0)
            p += 16
        """,
    ),
    exact(
        "loops nest, swap and may be empty",
        "p",
        "q",
        setup="""
        p = 0
        q = 1
        for k in tl.range(s, num_stages=2):
            for m in range(k, 4):
                p, q = q, p + q * m
        """,
    ),
    exact(
        "descending loops",
        "r",
        setup="""
        r = 0
        for k in range(s, -1, -1):
            r = r * 3 + k
        for k in range(s + 3, 0, -4):
            r = r * 11 + k
        for k in range(0, s, -2):
            r = 0
        """,
    ),
    exact("the loop variable is runtime", "r", setup="r = 0\nfor k in range(-7, -6):\n    r = k // 2", expected=(-3,)),
    exact(
        "that of static_range is not",
        "r",
        setup="r = 0\nfor k in tl.static_range(-7, -6):\n    r = k // 2",
        expected=(-4,),
    ),
    exact(
        "the loop variable is i32",
        "r",
        setup="r = tl.zeros((), tl.int64)\nfor k in range(4):\n    r += k * 2**30",
        expected=(-(2**31),),
    ),
    exact(
        "an i64 bound makes it i64",
        "r",
        setup="r = tl.zeros((), tl.int64)\nfor k in range((s - 3).to(tl.int64)):\n    r += k * 2**30",
        expected=(6 * 2**30,),
    ),
    exact("assigning to the loop variable", "r", setup="r = 0\nfor k in range(s):\n    k += 5\n    r += k"),
    exact(
        "static_range unrolls", "x", setup="for k in tl.static_range(1, 8, 3):\n    if k > 1:\n        x = x * k + 1"
    ),
    exact(
        "bounds from memory",
        "r",
        setup="r = 0\nfor k in range(tl.load(X), tl.load(Y), s):\n    r += k",
        x="i32 -20 0",
        y="i32 9 50",
    ),
    exact(
        "while",
        "steps",
        setup="""
        steps = 0
        while s != 1:
            if s % 2 == 0:
                s = s // 2
            else:
                s = 3 * s + 1
            steps += 1
        """,
    ),
    exact(
        "augmented assignment",
        "x",
        setup="x += y\nx *= 3\nx -= 1\nx //= 2\nx %= 17\nx <<= 2\nx |= 1\nx ^= y\nx &= 255\nx >>= 1",
    ),
    exact(
        "assertions vanish", "x", setup="tl.static_assert(x.shape[0] == 16)\ntl.device_assert(s < 0)", reference=("x",)
    ),
]

HOST = [
    real("a transposed copy", "a", returns="out.view(16, 16).t().contiguous()"),
    real("a slice with a step", "a", returns="out[0, 3::5]"),
    real("torch arithmetic", "a", returns="out[0] * 2 + y[:256]"),
    real("a torch sum", "a", returns="out.view(16, 16).sum(0)"),
    real("a concatenation", "x", returns="torch.cat([out[0, :16], y[:4].double()])"),
]

RULES = [*INTEGERS, *PROMOTION, *MEMORY, *WINDOWS, *CONTROL, *HOST]
