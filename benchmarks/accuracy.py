"""Measures each float operation on a GPU, and exits 1 if an error exceeds its entry in `domains/core/accuracy.py`.

    python benchmarks/accuracy.py

A float32 function of one variable is tried on every float32, and one of two variables on 2^29 pairs, against float64.
A float64 function is tried on 4,000 numbers against mpmath. A matrix product is tried on three kinds of input.
The last column is the worst error as a share of the bound.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import mpmath
import torch
import triton

from formalera.domains.core.accuracy import accuracy_of, format_of, operand_format, products_of
from formalera.domains.core.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, F64
from formalera.domains.core.primitives import Location, Op, Primitive, Register, Routine

CHUNK, SAMPLES, SIDE, INNER = 1 << 28, 4000, 64, 128
TINY = 2.0**F32.min_exponent
TORCH = {
    F8E4M3: torch.float8_e4m3fn,
    F8E5M2: torch.float8_e5m2,
    F16: torch.float16,
    BF16: torch.bfloat16,
    F32: torch.float32,
}
HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n@triton.jit\n"
POINTWISE = """def kernel(X, Y, OUT):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x, y = tl.load(X + i), tl.load(Y + i)
    tl.store(OUT + i, {})
"""
PRODUCT = """def kernel(A, B, OUT, K, M: tl.constexpr):
    i, j, k = tl.arange(0, M)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 128)
    acc = tl.zeros((M, 64), tl.{1})
    for start in range(0, K, 128):
        a, b = tl.load(A + i * K + start + k[None, :]), tl.load(B + j * K + start + k[:, None])
        acc = {0}
    tl.store(OUT + i * 64 + j, acc)
"""
FOLDER = tempfile.TemporaryDirectory()


def compiled(source):
    """Triton reads a kernel's source from its file."""
    path = Path(FOLDER.name, f"kernel_{abs(hash(source))}.py")
    path.write_text(HEADER + source)
    return runpy.run_path(str(path))["kernel"]


def pointwise(expression):
    kernel = compiled(POINTWISE.format(expression))

    def run(x, y):
        out = torch.empty_like(x)
        kernel[(len(x) // 1024,)](x, y, out)
        return out

    return run


def product(expression, a, b, accumulator="float32"):
    """`b` is transposed."""
    out = torch.empty(len(a), SIDE, device=a.device)
    compiled(PRODUCT.format(expression, accumulator))[(1,)](a, b, out, a.shape[1], len(a), num_stages=1)
    return out


def operation(name, routine, dtype, source=None, attribute=None):
    primitive = Primitive[name] if name.isupper() else Primitive.MATH
    result, operand = Register(0, dtype, (SIDE, SIDE)), Register(1, source or dtype, (SIDE, INNER))
    return Op(primitive, result, (operand, operand), attribute if name.isupper() else name, Location("", 0), routine)


def unary(name):
    return lambda x, y: getattr(torch, name)(x)


LIBRARY = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")
BUILTIN = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sin", "cos", "floor", "ceil")
SLOPES = {"exp": torch.exp, "sin": torch.ones_like, "cos": torch.ones_like}  # Bounds on the derivatives.
# The expression, its last primitive or function, its routine and its exact value.
SINGLE = [
    *((f"tl.{name}(x)", name, Routine(), unary(name)) for name in BUILTIN),
    *((f"libdevice.{name}(x)", name, Routine("library"), unary(name)) for name in LIBRARY),
    *((f"libdevice.fast_{n}f(x)", n, Routine("fast"), unary(n)) for n in ("exp", "log", "log2", "sin", "cos")),
    ("tl.sqrt_rn(x)", "sqrt", Routine("rn"), unary("sqrt")),
    ("libdevice.rsqrt_rn(x)", "rsqrt", Routine("rn", flushes=True), unary("rsqrt")),
    ("libdevice.tan(x)", "DIVIDE", Routine("tan"), unary("tan")),
    ("libdevice.erfc(x)", "SUBTRACT", Routine("erfc"), unary("erfc")),
    *(
        (f"libdevice.pow(x, {p})", "MULTIPLY", Routine("small pow"), lambda x, y, p=p: x**p)
        for p in (1.0, 2.0, 3, 4, 0.5)
    ),
    ("libdevice.pow(x, y)", "exp", Routine("pow"), torch.pow),
    ("x / y", "DIVIDE", Routine(), torch.div),
    ("1 / x", "DIVIDE", Routine(), unary("reciprocal")),
    ("tl.div_rn(x, y)", "DIVIDE", Routine("rn"), torch.div),
    ("libdevice.fast_dividef(x, y)", "DIVIDE", Routine("fast"), torch.div),
    ("tl.fma(x, y, x)", "ADD", Routine(), lambda x, y: x * y + x),
    ("libdevice.mul_rz(x, y)", "MULTIPLY", Routine("rz", flushes=True), torch.mul),
    ("libdevice.div_ru(x, y)", "DIVIDE", Routine("ru", flushes=True), torch.div),
    ("libdevice.add_rd(x, y)", "ADD", Routine("rd", flushes=True), torch.add),
]
CASTS = [
    ("x.to(tl.float16)", F16, ""),
    ("x.to(tl.float16, 'rtz')", F16, "rz"),
    ("x.to(tl.bfloat16, 'rtz')", BF16, "rz"),
    ("x.to(tl.float8e4nv).to(tl.float32)", F8E4M3, ""),
    ("x.to(tl.float8e5).to(tl.float32)", F8E5M2, ""),
    ("x.to(tl.float8e5, 'rtz').to(tl.float32)", F8E5M2, "rz"),
]
EXACTLY = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2), "rsqrt": lambda x: 1 / mpmath.sqrt(x)}
# The expression, the dtypes of the operands and of the result, the routine and the format of the operands.
PRODUCTS = [
    ("tl.dot(a, b, acc, input_precision='ieee')", F32, F32, Routine("serial"), None),
    ("tl.dot(a, b, acc, input_precision='tf32')", F32, F32, Routine("tensor"), "tf32"),
    ("tl.dot(a, b, acc, input_precision='tf32x3')", F32, F32, Routine("split"), None),
    ("tl.dot(a, b, acc, input_precision='bf16x3')", F32, F32, Routine("split"), "bf16x3"),
    ("tl.dot(a, b, acc, input_precision='bf16x6')", F32, F32, Routine("split"), None),
    ("tl.dot(a, b, acc)", BF16, F32, Routine("tensor"), None),
    ("tl.dot(a, b, acc)", F16, F32, Routine("tensor"), None),
    ("tl.dot(a, b, acc, out_dtype=tl.float16)", F16, F16, Routine("tensor"), None),
    ("tl.dot(a, b, acc)", F8E4M3, F32, Routine("short"), None),
    ("tl.dot(a, b, acc, max_num_imprecise_acc=32)", F8E4M3, F32, Routine("short", 32), None),
    ("tl.dot(a, b, acc, max_num_imprecise_acc=0)", F8E4M3, F32, Routine("tensor"), None),
]


def arguments(binary):
    if not binary:
        for start in range(-(1 << 31), 1 << 31, CHUNK):
            x = (torch.arange(CHUNK, device="cuda", dtype=torch.int32) + start).view(torch.float32)
            yield x, x
        return
    bits = torch.randint(-(1 << 31), (1 << 31) - 1, (2, CHUNK), device="cuda", dtype=torch.int32)
    yield tuple(bits.view(torch.float32))
    yield torch.randn(CHUNK, device="cuda").exp(), 8 * torch.randn(CHUNK, device="cuda")


def measure_single(expression, op, exactly):
    """The worst relative error in units of u, and the worst share of the bound."""
    accuracy, dtype, run = accuracy_of(op), format_of(op), pointwise(expression)
    worst = share = 0.0
    for x, y in arguments("y" in expression):
        got, x, y = run(x, y).double(), x.double(), y.double()
        exact = exactly(x, y)
        asked = x.isfinite() & y.isfinite() & (y.abs() <= accuracy.largest_divisor) & ~exact.isnan()
        if accuracy.flushes:
            asked &= (x.abs() >= TINY) & (y.abs() >= TINY) & ((exact.abs() > TINY * 1.001) | (got != 0))
        if not accuracy.saturates:  # An infinity stands for anything past the largest number.
            got = got.clamp(-dtype.largest, dtype.largest)
        exact = exact.clamp(-dtype.largest, dtype.largest)
        size = exact.abs().clamp(min=2.0**dtype.min_exponent)
        bound = accuracy.relative * size + accuracy.absolute
        if accuracy.argument and op.routine.name != "pow":  # That is only a margin.
            bound += accuracy.argument * x.abs() * SLOPES[op.attribute](x)
        error = torch.where(asked, (got - exact).abs().nan_to_num(torch.inf) / dtype.roundoff, 0)
        worst = max(worst, (error / size).nan_to_num(0).max().item())
        share = max(share, torch.where(error > 0, error / bound, 0).max().item())
    return worst, share


def measure_double(name, op):
    x = (1.5 * torch.randn(4096, device="cuda", dtype=torch.float64)).exp().clamp(max=25)
    got = pointwise("libdevice.pow(x, y)" if name == "pow" else f"libdevice.{name}(x)")(x, x)
    exactly = (lambda x: x**x) if name == "pow" else EXACTLY.get(name) or getattr(mpmath, name)
    with mpmath.workprec(120):
        pairs = zip(x.tolist()[:SAMPLES], got.tolist(), strict=False)
        worst = float(max(abs(result / exactly(mpmath.mpf(at)) - 1) for at, result in pairs)) / F64.roundoff
    return worst, worst / accuracy_of(op).relative


def matrices(dtype):
    """Of one sign, of both, and one large product before many that are just too small to count."""
    shape = (2, SIDE, INNER)
    small = 2.0 ** (-13 * torch.rand(2, SIDE, 1, device="cuda")) * (1 + torch.rand(shape, device="cuda"))
    small[:, :, 0] = 1
    for pair in (torch.rand(shape, device="cuda"), torch.randn(shape, device="cuda"), 64 * small):
        yield tuple(pair.to(TORCH[dtype]))


def measure_product(expression, op):
    """Errors are relative to the sum of the products' magnitudes."""
    accuracy, unit, operands = accuracy_of(op), format_of(op).roundoff, operand_format(op)
    worst = 0.0
    for a, b in matrices(op.operands[0].dtype):
        if op.out.dtype == F16:
            a, b = a / 16, b / 16
        got, a, b = product(expression, a, b, f"float{op.out.dtype.bits}"), a.double(), b.double()
        worst = max(worst, ((got - a @ b.T).abs() / (a.abs() @ b.abs().T)).max().item())
    bound = accuracy.relative * products_of(op) * unit + (4 * operands.roundoff if operands else 0)
    return worst / unit, worst / bound


def rows():
    for expression, name, routine, exactly in SINGLE:
        op = operation(name, routine, F32)
        yield expression, op, *measure_single(expression, op, exactly)
    for expression, dtype, mode in CASTS:
        op = operation("CAST", Routine(mode), dtype, F32)
        yield expression, op, *measure_single(expression, op, lambda x, y: x)
    for name in (*LIBRARY, "tan", "erfc", "pow"):
        op = operation(name, Routine("library" if name in LIBRARY else name), F64)
        yield f"libdevice.{name}", op, *measure_double(name, op)
    for expression, source, dtype, routine, operands in PRODUCTS:
        op = operation("DOT", routine, dtype, source, operands)
        yield f"{expression} of {source}", op, *measure_product(expression, op)


def main():
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    print("| Operation | Format | Relative | Absolute | Argument | Measured | Share |\n" + "|---" * 7 + "|")
    exceeded = False
    for name, op, worst, share in rows():
        a = accuracy_of(op)
        cells = f"`{name}`", format_of(op), a.relative, a.absolute, a.argument, f"{worst:.3g}", f"{share:.3f}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        exceeded |= not share <= 1 + 1e-6  # The float64 yardstick has its own error.
    return int(exceeded)


if __name__ == "__main__":
    sys.exit(main())
