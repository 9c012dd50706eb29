"""Runs a Plan's steps again, with each float operation wrapped in a FLOAT node that says how it rounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from formalera.domains.core.accuracy import ROUNDINGS, accuracy_of, format_of, operand_format, products_of
from formalera.domains.core.dtypes import F32, F64
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.floats.terms import EACH_TERM, WHOLE, annotated, as_operand
from formalera.domains.induction import System
from formalera.domains.terms import TRUE, Cause, Term, TermOp, reals
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.values.intervals import longest
from formalera.domains.values.symbolic import exact
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ, Event, MemoryAccess
from formalera.engine.interpret.inference import kinds_in
from formalera.engine.interpret.memory import KnownWrite, Memory, UnknownWrite
from formalera.engine.interpret.symbolic import SymbolicRun, run_launch
from formalera.engine.interpret.torch_steps import run_compute
from formalera.engine.ir.plan import Compute


def _operation(op: Op, repeats: int) -> FloatOperation:
    return FloatOperation(format_of(op), accuracy_of(op), op.location, repeats)


@dataclass(frozen=True)
class FloatWrite(KnownWrite):
    """Atomic additions round once for each contribution."""

    def combined(self, old: Term, contributions: Term) -> Term:
        total, atomic = super().combined(old, contributions), self.write.site.statement
        if not (self.write.kind == "sum" and self.tensor.dtype.is_float and isinstance(atomic, Op)):
            return total
        return reals.computed(total, _operation(atomic, EACH_TERM))


class FloatRun(SymbolicRun):
    write_class = FloatWrite

    def op(self, op: Op) -> None:
        if op.result is None or not op.result.dtype.is_float or op.primitive in _UNCHANGED:
            super().op(op)
        elif op.primitive is Primitive.DOT:
            self.values[op.result] = self._dot(op)
        else:
            value, operands, operation = self._exact(op), [self.values[r] for r in op.operands], self._operation(op)
            is_exact = value in operands and op.primitive is not Primitive.CAST  # As x + 0 is.
            is_exact |= value.op in (TermOp.CONST, TermOp.INFINITY, TermOp.NAN) and op.primitive is Primitive.CAST
            rounds = operation.accuracy.relative or operation.accuracy.absolute
            self.values[op.result] = reals.computed(value, operation) if rounds and not is_exact else value

    def _operation(self, op: Op) -> FloatOperation:
        count = op.operands[0].shape[op.attribute.axis] if op.primitive in (Primitive.FOLD, Primitive.SCAN) else 1
        return _operation(op, longest(self, count) * longest(self, products_of(op)))

    def _exact(self, op: Op) -> Term:
        """The result before it is rounded."""
        if op.primitive is Primitive.MATH and op.attribute not in WHOLE:
            return reals.library(op.attribute, self.values[op.operands[0]])
        if op.primitive is Primitive.CAST and (source := op.operands[0]).dtype.kind != "bool":
            value = exact(self, source, self.values[source])
            if value.op not in (TermOp.CONST, TermOp.INFINITY, TermOp.NAN):
                return value
        super().op(op)
        value = self.values[op.out]
        return annotated(value, F64, op.location) if op.primitive is Primitive.SCALAR else value

    def _dot(self, op: Op) -> Term:
        given, narrow = {tile: self.values[tile] for tile in op.operands}, operand_format(op)
        tensors = tuple(sorted(set[str]().union(*map(tensors_read, given.values())))) or ("",)
        for tile, value in given.items():
            cut = narrow and FloatOperation(narrow, ROUNDINGS["rz"], op.location, operand_of=tensors)
            self.values[tile] = reals.computed(value, cut) if cut else as_operand(value, tensors)
        for part in op.definition:
            if part.primitive is Primitive.CAST:  # A product of two narrower floats is exact.
                self.values[part.out] = self.values[part.operands[0]]
            else:
                super().op(part)
        self.values.update(given)
        total = reals.computed(self.values[op.out], operation := self._operation(op))
        promoted = operation._replace(dtype=op.out.dtype, repeats=longest(self, op.operands[0].shape[-1]))
        return total if operation.dtype == op.out.dtype else reals.computed(total, promoted)


_UNCHANGED = frozenset({Primitive.LITERAL, Primitive.LOAD, Primitive.ATOMIC, Primitive.COMBINE, Primitive.OPAQUE})


def _events(analysis: Analysis, memory: Memory, index: int) -> Sequence[Event]:
    stage = analysis.stages[index]
    if not isinstance(step := stage.step, Compute):
        assert stage.variant is not None and stage.program is not None
        return run_launch(stage.program, stage.variant.grid, analysis.facts, memory, index, kind=FloatRun)
    if step.formula is not None:
        dtype = F64 if memory.buffers[step.target.buffer].dtype == F64 else F32
        step = replace(step, formula=annotated(step.formula, dtype, step.location))
    return run_compute(step, analysis.facts, memory, index, whole_functions=True, kept=kinds_in(analysis.spec))


def float_memory(analysis: Analysis) -> Memory:
    """The analysis's memory, with FLOAT nodes in the values that it knows."""
    memory = replace(analysis.memory, layers={}, systems=(), meant=frozenset())
    for index in range(len(analysis.stages)):
        memory = with_stage(analysis, memory, index)
    return memory


def with_stage(analysis: Analysis, memory: Memory, index: int) -> Memory:
    """`memory` is that in floats before the stage."""
    events = _events(analysis, memory, index)
    writes = {e.site.order: e for e in events if isinstance(e, MemoryAccess) and e.kind != READ}
    memory = replace(memory, systems=(*memory.systems, *(e for e in events if isinstance(e, System))))
    for layer in _layers(analysis.memory, index):
        memory = memory.with_layer(_rewritten(layer, writes) if isinstance(layer, KnownWrite) else layer)
    return memory


def _layers(memory: Memory, stage: int) -> Iterator[KnownWrite | UnknownWrite]:
    return (layer for layers in memory.layers.values() for layer in layers if layer.serial[0] == stage)


def _rewritten(layer: KnownWrite, writes: dict[int, MemoryAccess]) -> KnownWrite | UnknownWrite:
    if (write := writes.get(layer.write.site.order)) is None:
        cause = Cause(reals.UNMODELLED, "this store is not modelled in floats", layer.write.site.location, layer.serial)
        return UnknownWrite(cause, layer.tensor, TRUE)
    return FloatWrite(layer.facts, replace(write, lemma=layer.write.lemma), layer.tensor, layer.targets, layer.serial)
