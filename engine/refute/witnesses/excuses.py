"""The errors that the claim in floats allows a kernel beyond its reference's. None of them may make a witness."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache

import numpy as np

from formalera.domains.core.accuracy import operand_format
from formalera.domains.core.dtypes import F22, F32, DType
from formalera.domains.core.graphs import reachable
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.floats.setting import STALL
from formalera.domains.terms import TermOp
from formalera.domains.terms.core import subterms
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.refute.replay import Replay
from formalera.engine.refute.witnesses.blame import edges

_CARRYING = frozenset(Primitive[name] for name in ("BROADCAST", "RESHAPE", "PERMUTE", "CAST", "SELECT", "LOAD"))

_SHORT_STALL = 3 / 16  # Of k * u in the short accumulator. It is past what the proof excuses.


@lru_cache(maxsize=4)
def spared(analysis: Analysis, output: SpecOutput) -> frozenset[Hashable]:
    """The operations that round a matrix product's operand to an input's dtype, or to a tf32 that is allowed."""
    operations, spec = [*analysis.operations()], analysis.spec
    dots = [op for op in operations if op.primitive is Primitive.DOT]
    written = [cast.rounding for cast in subterms(output.evaluated, TermOp.ROUNDED)]
    written += [output.dtype, *(tensor.dtype for tensor in analysis.signature.tensors)]
    coarsest = min((dtype.precision for dtype in written if dtype.is_float), default=64)
    is_allowed = spec is not None and spec.claim.allow_tf32
    found: set[Hashable] = {
        dot for dot in dots if (cut := operand_format(dot)) and (is_allowed or cut.precision >= coarsest)
    }
    computed = {op.result for op in operations if op.primitive not in _CARRYING}
    flows = edges(analysis)[0]
    sources = {value: earlier for value, earlier in flows.items() if value not in computed}
    fed = reachable([operand for dot in dots for operand in dot.operands], sources)
    narrow = {tensor.dtype for tensor in analysis.signature.tensors if tensor.dtype.is_float and tensor.dtype.bits < 32}
    dtypes = {tensor.name: tensor.dtype for tensor in analysis.signature.tensors}

    def is_excused(value: Hashable, dtype: DType) -> bool:
        """To narrow wider tensors alone, for a wider output, is a loss."""
        if value not in fed or dtype not in narrow:
            return False
        own = {dtypes[name] for name in reachable([value], flows) if isinstance(name, str) and name in dtypes}
        return not own or dtype in own or output.dtype.precision <= dtype.precision

    found |= {op for op in operations if op.result and is_excused(op.result, op.result.dtype)}
    steps = (stage.step for stage in analysis.stages if isinstance(stage.step, Compute))
    held = analysis.memory.buffers
    found |= {step for step in steps if is_excused(step.target.buffer, held[step.target.buffer].dtype)}
    return frozenset(found)


def short_sums(analysis: Analysis, depth: int) -> frozenset[Hashable]:
    """The products of fp8 inputs in the tensor core's short accumulator, unless their run is long enough to stall."""
    found = frozenset(op for op in analysis.operations() if op.routine.name == "short")
    stalls = depth * F22.roundoff > _SHORT_STALL and any(op.primitive is Primitive.ADD for op in found)
    is_given = any(tensor.dtype.is_float and tensor.dtype.bits == 8 for tensor in analysis.signature.tensors)
    return found if is_given and not stalls else frozenset()


@lru_cache(maxsize=4)
def beside_products(analysis: Analysis) -> frozenset[str]:
    """The inputs that reach no matrix product and no accumulator of one, as a bias that is added at the end does."""
    flows = edges(analysis)[0]
    dots = {op.out for op in analysis.operations() if op.primitive is Primitive.DOT}
    sums = [
        op.out for op in analysis.operations() if op.primitive is Primitive.ADD and not dots.isdisjoint(op.operands)
    ]
    return frozenset(t.name for t in analysis.signature.tensors) - reachable([*dots, *sums], flows)


def serial_depth(analysis: Analysis, replay: Replay, *, dots: bool = True) -> int:
    """How many additions one term may have passed through in a row. A run longer than the claim allows counts 0."""
    trips = max(1, replay.most_trips)
    counts = (np.unique(np.concatenate(parts), return_counts=True)[1].max() for parts in replay.atomics.values())
    atomics, operations = int(max(counts, default=0)), [*analysis.operations()]
    products = max((op.operands[0].shape[-1] for op in operations if op.primitive is Primitive.DOT), default=1)
    lanes = max(map(_lanes_in_turn, operations), default=0)
    return 0 if atomics * F32.roundoff > STALL else trips * (products if dots else 1) + atomics + lanes


def _lanes_in_turn(op: Op) -> int:
    """numpy adds in a tree only along the last axis."""
    if op.primitive not in (Primitive.FOLD, Primitive.SCAN):
        return 0
    shape, axis = op.operands[0].shape, op.attribute.axis
    return 0 if op.primitive is Primitive.FOLD and axis == len(shape) - 1 else int(shape[axis])
