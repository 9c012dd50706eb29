"""The roundings that lie on the paths to each buffer of a Plan, and those that a spec allows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from formalera.domains.core.dtypes import BOOL, DType
from formalera.domains.core.primitives import Block, Branch, Primitive, While, ops_in, pointee_of, statements
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import subterms
from formalera.domains.terms.rounding import expanded
from formalera.domains.values import formats
from formalera.domains.values.formats import FORMATS, Format, Rounding
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.spec import SpecOutput


class FormatsOfLaunch(Launch):
    """The format domain's view of one launch."""

    def __init__(
        self, program: Block, grid: tuple[Term, Term, Term], facts: Facts, working: DType, buffers: Mapping[str, Format]
    ) -> None:
        super().__init__(program, grid, facts, before=lambda _, buffer: buffers[buffer])
        self.working, self.buffers = working, buffers

    def written(self) -> dict[str, Format]:
        """The buffers afterwards. A store may cover only a part, so it adds to what was there."""
        values, after = self.values(FORMATS), dict(self.buffers)
        conditions = [s.condition for s in statements(self.program) if isinstance(s, Branch | While)]
        for op in ops_in(self.program, Primitive.STORE, Primitive.ATOMIC):
            buffer, stored = pointee_of(op).buffer, op.operands[2]
            value = formats.steered(values[stored], *(values[r] for r in (*op.operands[:2], *conditions)))
            if op.primitive is Primitive.ATOMIC and op.attribute.kind == "sum" and stored.dtype.is_float:
                value = replace(value, fits=frozenset())
                value = formats.rounded(value, stored.dtype, self.working, op.location, op, sums=True)
            after[buffer] = formats.joined((after[buffer], value))
        return after


def buffer_formats(analysis: Analysis, working: DType) -> Mapping[str, Format]:
    """Of every buffer after the last step."""
    memory, blank = analysis.memory, Format(fits=formats.FLOATS)
    held = {name: formats.stored_as(t.dtype) if name in memory.inputs else blank for name, t in memory.buffers.items()}
    for stage in analysis.stages:
        step, program = stage.step, stage.program
        if isinstance(step, Compute):
            sources, target = [held[source.buffer] for source in step.sources], step.target.buffer
            value = formats.joined(sources)
            if step.formula is not None:
                read = {str(number): source for number, source in enumerate(sources)}.__getitem__
                value = formats.of_term(expanded(step.formula), read, working, step.location, step)
            held[target] = formats.joined((held[target], value))
        elif stage.variant and program:
            loaded = {pointee_of(op).buffer for op in ops_in(program, Primitive.LOAD)}
            # Each further run carries values through one more store that the launch reads back.
            read_back = [op for op in ops_in(program, Primitive.STORE) if pointee_of(op).buffer in loaded]
            for _ in range(1 + min(len(read_back), 4)):
                held = FormatsOfLaunch(program, stage.variant.grid, analysis.facts, working, held).written()
    return held


@dataclass(frozen=True)
class Allowance:
    """The narrow formats that the spec of one output uses itself."""

    values: frozenset[DType]
    accumulators: frozenset[DType]
    operands: frozenset[DType]  # Of a dot, besides.

    @staticmethod
    def of(output: SpecOutput, inputs: Mapping[str, DType], working: DType) -> Allowance:
        found = formats.of_term(
            output.formula, lambda name: formats.stored_as(inputs.get(name, BOOL)), working, None, None
        )
        values = {r.dtype for r in found.roundings} | ({output.dtype} if output.dtype.is_float else set())
        accumulators = {r.dtype for r in found.roundings if r.role == "accumulator"}
        # torch scatters with atomics, in the dtype of its result.
        scatters = any(TermOp.READ in total.args[0].ops for total in subterms(output.formula, TermOp.SUM_OVER))
        operands = frozenset(dtype for dtype in inputs.values() if dtype.is_float)
        return Allowance(frozenset(values), frozenset(values if scatters else accumulators), operands)

    def permits(self, r: Rounding) -> bool:
        allowed = self.accumulators if r.role == "accumulator" else self.values
        return any(r.dtype.holds(dtype) for dtype in allowed) or self.excuses(r)

    def excuses(self, r: Rounding) -> bool:
        return r.role == "operand" and r.dtype in self.operands
