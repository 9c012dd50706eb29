"""A program as a file with `run` and `reference`."""

from floats.expressions import REDUCTIONS, Node, apply, in_order
from floats.programs import BLOCK, LOOP_BLOCK, TILE, Program

_TRITON = {
    **{op: f"tl.{op}({{}})" for op in "abs exp exp2 log log2 sqrt rsqrt erf sigmoid sin cos".split()},  # noqa: SIM905
    **{op: f"libdevice.{op}({{}})" for op in ("tanh", "expm1", "log1p")},
    **{f"fast_{op}": f"libdevice.fast_{op}f({{}})" for op in ("exp", "log", "sin")},
    **{op: f"{{}} {sign} {{}}" for op, sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}.items()},
    "fast_div": "libdevice.fast_dividef({}, {})",
    "neg": "-{}",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    "above": "tl.where({} > {}, {}, {})",
    "cast": "{}.to(tl.{option}).to(tl.float32)",
}
_FILE = '''\
"""{args}

{spellings}
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def kernel({pointers}, OUT, N, BLOCK: tl.constexpr):
    row = tl.program_id(0)
{body}


def run({inputs}):
    out = torch.empty({shape}, dtype=torch.{output}, device=x.device)
    kernel[(x.shape[0],)]({inputs}, out, x.shape[-1], BLOCK={block})
    return out


def reference({inputs}):
    {inputs} = {widened}
    {lines}
    return v{last}.to(torch.{output})
'''


def _number(value: float) -> str:
    return "float('-inf')" if value == float("-inf") else repr(value)


class _Body:
    def __init__(self, layout: str) -> None:
        self.layout, self.indent = layout, "    "
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        if layout == "tile":
            self.add("lane = tl.arange(0, BLOCK)", "at = (row * BLOCK + lane[:, None]) * BLOCK + lane[None, :]")
        elif layout == "block":
            self.add("col = tl.arange(0, BLOCK)", "at, mask = row * N + col, col < N")
        self.mask = "" if layout == "tile" else ", mask=mask"

    def add(self, *lines: str) -> None:
        self.lines += [self.indent + line for line in lines]

    def let(self, text: str) -> str:
        self.add(f"{(name := f't{len(self.lines)}')} = {text}")
        return name

    def masked(self, at: Node, other: float) -> str:
        return f"tl.where(mask, {self.name(at)}, {_number(other)})" if self.mask else self.name(at)

    def open_loop(self) -> None:
        self.add("for start in range(0, N, BLOCK):")
        self.indent *= 2
        self.add("col = start + tl.arange(0, BLOCK)", "at, mask = row * N + col, col < N")

    def close_loop(self) -> None:
        self.indent = "    "
        self.names = {at: name for at, name in self.names.items() if not at.is_wide}

    def prepare(self, root: Node) -> None:
        """Computes all that a loop over the row needs and that does not vary along it."""
        for at in in_order(root):
            if not at.is_wide:
                self.name(at)

    def name(self, at: Node) -> str:
        if at not in self.names:
            self.names[at] = self.compute(at)
        return self.names[at]

    def compute(self, at: Node) -> str:
        if at.op in ("const", "length"):
            return _number(at.option) if at.op == "const" else "N" if self.mask else f"{TILE}.0"
        if at.op == "input":
            return self.let(f"tl.load({at.option.upper()} + at{self.mask and ', mask=mask, other=0.0'}).to(tl.float32)")
        if at.op in REDUCTIONS:
            return self.looped(at) if self.layout == "loop" else self.reduced(at)
        if at.op == "cumsum":
            return self.let(f"tl.cumsum({self.masked(at.args[0], 0.0)}, 0)")
        names = [*map(self.name, at.args)]
        if at.op != "dot":
            return self.let(_TRITON[at.op].format(*names, option=at.option))
        if at.option in ("ieee", "tf32"):
            return self.let(f"tl.dot({names[0]}, {names[1]}, input_precision='{at.option}')")
        return self.let(f"tl.dot({names[0]}.to(tl.{at.option}), {names[1]}.to(tl.{at.option}))")

    def reduced(self, at: Node) -> str:
        (a,), axis = at.args, "0" if self.mask else "1, keep_dims=True"
        if at.op == "running_top":
            return self.name(apply("max", apply("top", a), at.option))
        if at.op == "running_sum":
            return self.name(apply("sum", apply("exp", a - apply("running_top", a, option=at.option))))
        if at.op == "narrow_sum":
            return self.let(f"tl.sum({self.masked(a, 0.0)}.to(tl.{at.option}), {axis}).to(tl.float32)")
        name, other = ("sum", 0.0) if at.op == "sum" else ("max", float("-inf"))
        return self.let(f"tl.{name}({self.masked(a, other)}, {axis})")

    def looped(self, at: Node) -> str:
        (a,), lowest = at.args, float("-inf")
        self.prepare(a)
        if at.op.startswith("running"):
            top, total = self.let(f"tl.full([], {_number(at.option)}, tl.float32)"), self.let("0.0")
            self.open_loop()
            block = self.let(self.masked(a, lowest))
            new = self.let(f"tl.maximum({top}, tl.max({block}, 0))")
            self.add(
                f"{total} = {total} * tl.exp({top} - {new}) + tl.sum(tl.exp({block} - {new}), 0)", f"{top} = {new}"
            )
            self.close_loop()
            self.names[apply("running_top", a, option=at.option)] = top
            self.names[apply("running_sum", a, option=at.option)] = total
            return self.names[at]
        dtype = at.option or "float32"
        lanes = self.let(f"tl.full([BLOCK], {_number(lowest if at.op == 'top' else 0.0)}, tl.{dtype})")
        self.open_loop()
        if at.op == "top":
            self.add(f"{lanes} = tl.maximum({lanes}, {self.masked(a, lowest)})")
        else:
            self.add(f"{lanes} += {self.masked(a, 0.0)}.to(tl.{dtype})")
        self.close_loop()
        return self.let(f"tl.{'max' if at.op == 'top' else 'sum'}({lanes}.to(tl.float32), 0)")

    def store(self, root: Node) -> None:
        if not root.is_wide:
            self.add(f"tl.store(OUT + row{'' if self.mask else ' * BLOCK + lane[:, None]'}, {self.name(root)})")
            return
        if self.layout == "loop":
            self.prepare(root)
            self.open_loop()
        self.add(f"tl.store(OUT + at, {self.name(root)}{self.mask})")


def source(program: Program) -> str:
    body, inputs = _Body(program.layout), ", ".join(program.ranges)
    body.store(program.kernel)
    return _FILE.format(
        args=" ".join([*(f"--arg '{a}'" for a in program.args), *(f"--where '{w}'" for w in program.where)]),
        spellings="\n".join(program.spellings),
        pointers=inputs.upper(),
        body="\n".join(body.lines),
        inputs=inputs,
        shape="x.shape" if program.kernel.is_wide else "(*x.shape[:-1], 1)",
        output=program.output,
        block={"block": BLOCK, "loop": LOOP_BLOCK, "tile": TILE}[program.layout],
        widened=", ".join(f"{name}.float()" for name in program.ranges),
        lines="\n    ".join(program.lines),
        last=len(program.lines) - 1,
    )
