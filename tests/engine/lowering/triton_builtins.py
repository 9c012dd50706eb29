"""A kernel for each builtin that the lowering models."""

from math import nan

from triton_case import exact, real

ELEMENTWISE = [
    *(real(f"tl.{name}", f"tl.{name}(x)") for name in ("exp", "exp2", "sin", "cos", "erf", "sigmoid", "abs")),
    *(real(f"tl.{name}", f"tl.{name}(x * 3)") for name in ("floor", "ceil")),
    *(real(f"tl.{name}", f"tl.{name}(x)", x="f32 1 9") for name in ("log", "log2", "sqrt", "sqrt_rn", "rsqrt")),
    real("float arithmetic", "x + y", "x - y", "x * y", "x / y", "-x", "2 - x", "1 / y"),
    real("named arithmetic", "tl.fdiv(x, y)", "tl.div_rn(x, y)", "tl.fma(x, y, x)", "tl.add(x, y)", "tl.math.exp(x)"),
    real("methods", "x.abs()", "x.exp()", "a.sum(1)", "a.max(axis=0)", "x.cast(tl.float64)"),
    real("outside a function's domain", "tl.sqrt(-x)", "tl.log(x * 0)", "tl.rsqrt(x * 0)", x="f32 1 9"),
    real("extremes", "tl.maximum(x, y)", "tl.minimum(x, y)", "tl.maximum(x, 0)", "tl.clamp(x, -0.5, 0.25)"),
    exact("integer extremes", "tl.maximum(x, y)", "tl.minimum(x, 3)", "tl.abs(x)", "tl.maximum(x.to(tl.uint32), y)"),
    real(
        "extremes drop a NaN",
        "tl.maximum(q, 2.0)",
        "tl.minimum(q, 2.0)",
        "tl.max(q, 0)",
        "tl.min(q, 0)",
        "tl.maximum(q, 2.0, propagate_nan=tl.PropagateNan.ALL)",
        setup="q = tl.where(i == 0, x * float('nan'), i)",
        expected=([2, 2, 2, 3], [2, 1, 2, 2], 15, 1, [nan, 2, 2, 3]),
    ),
    real("where is a true select", "tl.where(x > 0, tl.sqrt(x), 0)", "(x > 0) * tl.sqrt(x)", "tl.where(s > 3, x, 1)"),
    real(
        "libdevice",
        *(f"libdevice.{name}(x)" for name in ("tanh", "exp", "expm1", "log", "log1p", "rsqrt", "sqrt", "rint")),
        "libdevice.pow(x, 2.0)",
        "libdevice.fast_expf(x)",
        "libdevice.fast_dividef(x, y)",
        x="f32 1 3",
        reference=(
            *(f"np.{name}(x)" for name in ("tanh", "exp", "expm1", "log", "log1p")),
            *("x**-0.5", "x**0.5", "np.rint(x)", "x**2", "np.exp(x)", "x / y"),
        ),
    ),
    real(
        "saturatef",
        *(f"libdevice.saturatef({x})" for x in ("x * 3", "tl.sqrt(x)", "x / 0.0")),
        x="f32 -1 1",
        reference=("np.clip(x * 3, 0, 1)", "np.sqrt(np.maximum(x, 0))", "x > 0"),
    ),
    real("a power of a positive base", "libdevice.pow(x, y)", x="f32 1 3", reference=("x**y",)),
    real(
        "libdevice by other names",
        *(f"libdevice.{name}" for name in ("tan(x)", "trunc(x * 9)", "rcp_rn(y)", "fma(x, y, x)", "sub_rz(x, y)")),
        *(f"libdevice.{name}" for name in ("abs(x)", "nearbyint(x * 9)", "isnan(tl.sqrt(x))", "isinf(x / 0.0)")),
        "libdevice.erfc(x) + tl.erf(x)",
        x="f32 -1 1",
        reference=(
            *("np.tan(x)", "np.trunc(x * 9)", "1 / y", "x * y + x", "x - y"),
            *("abs(x)", "np.rint(x * 9)", "x < 0", "x != 0", "1"),
        ),
    ),
    exact(
        "named integer arithmetic",
        "tl.sub(x, y)",
        "tl.mul(x, y)",
        "(x > 0).logical_and(y > 0)",
        "(x > 0).logical_or(y > 0)",
    ),
    exact(
        "what a dtype knows",
        *(f"x.dtype.{name}()" for name in ("is_int", "is_floating", "is_int_signed", "is_int32", "is_fp32")),
        *("x.dtype.get_int_max_value()", "x.dtype.get_int_min_value()", "x.dtype.primitive_bitwidth"),
    ),
]

SHAPES = [
    exact("arange", "tl.arange(4, 12)", "tl.arange(0, 1)"),
    real(
        "fills",
        "tl.full((2, 4), 1.5, tl.float32)",
        "tl.full([4], s, tl.int32)",
        "tl.zeros_like(x) + 1",
        "tl.zeros([2], dtype=tl.int8) - 1",
    ),
    exact("new axes", "x[:, None] - y[None, :]", "tl.expand_dims(x, 0) * tl.expand_dims(y, -1)", "x[:, None] + y"),
    exact(
        "broadcasts",
        "tl.broadcast_to(x[:, None], (16, 4))",
        "x[None, :].broadcast_to(2, 16)",
        "tl.broadcast(x[:, None], y[None, :])[1]",
    ),
    exact("reshape is row-major", "tl.sum(tl.reshape(a, (4, 64)), 0)", "tl.sum(x.reshape(2, 2, 4), 1)", "tl.ravel(a)"),
    exact("transposes", "tl.trans(a)", "a.T", "tl.trans(x.reshape(2, 8), 1, 0)"),
    exact("permute", "tl.permute(a.reshape(2, 8, 16), (2, 0, 1))", "a.reshape(4, 2, 32).permute(1, 2, 0)"),
    exact(
        "join and split", "tl.join(x, y)", "p", "q", "tl.interleave(x, y)", setup="p, q = tl.split(a.reshape(128, 2))"
    ),
    exact("cat keeps order", "tl.cat(x, y)", since=(3, 9)),
    exact("squeeze and unsqueeze", "tl.squeeze(x[:, None], 1) + y", "tl.unsqueeze(x, 1) + y", since=(3, 9)),
    exact("flip", "tl.flip(x, 0)", "tl.flip(a, 0)", "tl.flip(a, 1)"),
    exact("gather", "tl.gather(x, y, 0)", "tl.gather(a, b, 0)", "tl.gather(a, b, 1)", y="i32 0 15"),
    exact("swizzle2d", "p", "q", setup="p, q = tl.swizzle2d(i // 4, i % 4, 4, 4, 3)"),
    exact(
        "true promises change nothing",
        "tl.multiple_of(i * 1, 16)",
        "tl.max_contiguous(tl.multiple_of(i + 32, 16), 16)",
        "tl.max_constancy(i // 4, 4)",
        "tl.multiple_of(s * 8, 8)",
        setup="tl.assume(s > 0)",
    ),
]

REDUCTIONS = [
    *(
        real(
            f"tl.{name}",
            *(f"tl.{name}(a{rest})" for rest in ("", ", 0", ", axis=-1")),
            f"a - tl.{name}(a, 1, keep_dims=True)",
        )
        for name in ("sum", "max", "min")
    ),
    exact("narrow sums widen", "tl.sum(a)", "tl.sum(a > 99, 0)", "tl.max(a) + 100", "tl.cumsum(x, 0)", x="i8 50 127"),
    exact("an i32 sum wraps", "tl.sum(x)", "tl.sum(x, dtype=tl.int64)", x=f"i32 {2**30} {2**31 - 1}"),
    exact("argmax and argmin tie to the left", "tl.argmax(a, 1)", "tl.argmin(a, 0)", "tl.argmax(x, 0)", x="i32 0 4"),
    real("an extreme with its index", "top", "where", setup="top, where = tl.max(a, 1, return_indices=True)"),
    exact("reduce_or on bools", "tl.reduce_or(a > 45, 1)"),
    real("cumprod", "tl.cumprod(x, 0)", "tl.cumprod(x, 0, reverse=True)"),
    real("cumsum", "tl.cumsum(a)", "tl.cumsum(a, 1)", "tl.cumsum(x, 0, reverse=True)"),
    real("short sorts", "tl.topk(x, 4)", "tl.topk(a, 2)", "tl.sort(tl.topk(x, 4))"),
    real("softmax", "tl.softmax(x)", "tl.softmax(a)"),
    real("softmax keeps the axis", "tl.softmax(a, 1)", since=(3, 9)),
    real("softmax drops the axis", "tl.softmax(a, 1)", before=(3, 7)),
    real(
        "combiners",
        "tl.reduce(a, 1, plus)",
        "tl.reduce(a, 0, larger)",
        "tl.associative_scan(x, 0, plus)",
        "tl.associative_scan(x, 0, larger, reverse=True)",
        helpers="""
        @triton.jit
        def plus(u, v):
            return u + v

        @triton.jit
        def larger(u, v):
            return tl.maximum(u, v)
        """,
    ),
    real("dot", "tl.dot(a, b, input_precision='ieee')", "tl.dot(a, b.T, a, input_precision='ieee')"),
    real("dot accumulates f16 in f32", "tl.dot(a, b)", x="f16"),
    real("dot in tf32 is close", "tl.dot(a, b)", tolerance=3e-2),
    exact(
        "dot accumulates i8 in i32",
        "tl.dot(p, q)",
        setup="""
        k = tl.arange(0, 32)
        p = tl.load(X + i[:, None] * 8 + k[None, :])
        q = tl.load(Y + k[:, None] * 4 + i[None, :])
        """,
        x="i8 -128 127",
    ),
    real(
        "batched dot",
        "tl.sum(tl.dot(p, q) * (1 + k), 0)",
        setup="""
        k = tl.arange(0, 2)[:, None, None]
        p = tl.load(X + k * 100 + i[None, :, None] * 7 + i[None, None, :])
        q = tl.load(Y + k * 50 + i[None, :, None] * 5 + i[None, None, :])
        """,
        x="f16",
    ),
]

# These have no modelled value, and the replay must not make one up.
OPAQUE = [
    *(real(text, text) for text in ("x % y", "tl.sort(x)", "tl.rand(s, i)", "libdevice.atan(x)")),
    *(exact(text, text) for text in ("tl.xor_sum(x, 0)", "tl.umulhi(x, y)", "x.to(tl.float32, bitcast=True)")),
    exact("what an atomic returns", "tl.atomic_add(X + i, y)"),
    exact("an exchange", setup="tl.atomic_xchg(OUT + i, x)"),
]

BUILTINS = [*ELEMENTWISE, *SHAPES, *REDUCTIONS]
