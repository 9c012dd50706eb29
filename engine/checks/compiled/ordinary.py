"""The quick test that a kernel builds and fits, so that only the rest are compiled.

It lists what is known to build, and bounds shared memory from above.
`benchmarks/soundness/builds.py` holds it to the compiler.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from functools import cache

from formalera.domains.core.dtypes import BF16, F16, F32
from formalera.domains.core.primitives import (
    Block,
    Call,
    Loop,
    Op,
    Primitive,
    Register,
    Statement,
    ops_in,
    pointee_of,
    statements,
)
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import equal
from formalera.engine.interpret.symbolic import accesses_in_isolation
from formalera.engine.ir import dataflow
from formalera.engine.ir.compiler import Assembly, Unit
from formalera.engine.ir.errors import Unsupported
from formalera.engine.lowering import Lowered

DEFAULTS: Mapping[str, int] = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}  # Triton's.

_PLAIN = """
    program_id num_programs arange full zeros zeros_like to_tensor broadcast broadcast_to expand_dims unsqueeze squeeze
    item permute trans cast to where add sub mul minimum maximum clamp abs fma cdiv fdiv div_rn umulhi exp exp2 log log2
    sqrt sqrt_rn rsqrt sigmoid erf sin cos floor ceil sum max min argmax argmin cumsum cumprod softmax reduce
    associative_scan xor_sum reduce_or dot load store make_block_ptr advance debug_barrier atomic_add atomic_max
    atomic_min atomic_and atomic_or atomic_xor atomic_xchg atomic_cas rand randn randint rand4x randn4x randint4x philox
    multiple_of max_contiguous max_constancy assume device_assert static_assert static_print static_range range
    condition constexpr pointer_type get_int_dtype logical_and logical_or
"""
_RESHAPING = "reshape view ravel flip join split interleave cat"  # They may lay a vector out as they would a matrix.
_PURE = ("python.", "math.", "triton.", "libdevice.", "dtype.")
_OPTIONS = frozenset(
    {
        *(f"load with cache={cache}" for cache in (".ca", ".cg")),
        *(f"store with cache={cache}" for cache in (".wb", ".cg", ".cs", ".wt")),
        *(f"{access} with eviction=evict_{when}" for access in ("load", "store") for when in ("first", "last")),
        *(f"atomic {kind} on {dtype}" for kind in ("sum", "max", "min") for dtype in ("f32", "i32", "i64")),
        *(f"atomic {kind} on {dtype}" for kind in ("and", "or", "xor", "exchange", "cas") for dtype in ("i32", "i64")),
        "atomic sum on f16",
        *(f"dot of {dtype} into f32" for dtype in (F16, BF16)),
        *(f"dot of {F32} into f32 as {precision}" for precision in ("tf32", "ieee")),
        "dot of i8 into i32",
        # `_is_known` looks closer at these. A descriptor is the host's, since making one is not listed.
        *("descriptor", "descriptor.load", "descriptor.store", "tl.inline_asm_elementwise"),
    }
)
_IN_REGISTERS = re.compile(r"(=[hrlfd],)+([hrlfd],)*")  # The constraints of inline assembly.
_BOX = range(16, 257)  # The sides of a descriptor's block.
_ALIGNMENT = 1024  # Of a block that the copy engine fills.
# Eight-bit floats have conversions and no arithmetic.
_MOVES = frozenset(Primitive[name] for name in ("LOAD", "STORE", "BROADCAST", "RESHAPE", "PERMUTE", "CAST"))
_REGISTERS, _SPARE_REGISTERS = 65536, 48  # For one program; and for one thread, beside an accumulator.
_TENSOR_COLUMNS = 512
_VECTOR = 16  # The most consecutive elements of a tile that one thread holds.
_SLACK = 2048  # Bytes, for barriers and alignment.
_GAPS = 2  # A factor for the holes that the allocator leaves, where buffers come and go.


@cache
def _names(words: str) -> frozenset[str]:
    return frozenset(f"{prefix}.{word}" for word in words.split() for prefix in ("tl", "tensor"))


_LISTED = _OPTIONS | _names(_PLAIN) | _names(_RESHAPING)


def _copies(block: Block) -> list[Op]:
    """The accesses that the copy engine makes."""
    return [op for op in ops_in(block, Primitive.LOAD, Primitive.STORE) if pointee_of(op).tma]


def _is_a_matrix(copy: Op, unit: Unit) -> bool:
    shape, dtype = copy.operands[0].shape, unit.buffers[pointee_of(copy).buffer].dtype
    is_flat = len(shape) >= 2 and shape[:-2] in ((), (1,))
    return is_flat and all(side in _BOX for side in shape[-2:]) and dtype in (F16, BF16, F32)


def _is_known(unit: Unit, lowered: Lowered) -> bool:
    """Whether it uses only what is listed."""
    if not all(feature in _LISTED or feature.startswith(_PURE) for feature in lowered.features):
        return False
    if "descriptor" not in lowered.features:
        return True
    return unit.plan.target.has_tma and all(_is_a_matrix(copy, unit) for copy in _copies(lowered.program))


def _assembles_anywhere(unit: Unit, assembly: Assembly) -> bool:
    """What takes one lane in registers, and names none of the kernel's own, is the same text in every kernel."""
    if not (assembly.pack == 1 and _IN_REGISTERS.fullmatch(f"{assembly.constraints},")) or "%" in assembly.text:
        return False
    if any(dtype.bits < 16 for dtype in assembly.inputs + assembly.outputs):
        return False
    try:
        return not unit.ask(assembly.alone(unit.plan.target)).problem
    except Unsupported:
        return False


def _is_fp8(tile: Register) -> bool:
    return tile.dtype.is_float and tile.dtype.bits == 8


def _misuses_fp8(op: Op) -> bool:
    tiles = [*op.operands, *filter(None, [op.result])]
    if op.primitive is Primitive.CAST and any(map(_is_fp8, tiles)):
        return not any(tile.dtype in (F16, BF16, F32) for tile in tiles)
    return op.primitive not in _MOVES and any(map(_is_fp8, tiles))


def surely_assembles(unit: Unit, lowered: Lowered) -> bool:
    """Whether LLVM and ptxas accept it, and its threads have enough registers."""
    options, target = unit.variant.options, unit.plan.target
    threads = 32 * options.get("num_warps", DEFAULTS["num_warps"])
    if target.capability == 89:  # There ptxas crashes on some kernels that use only what is listed.
        return False
    if "maxnreg" in options or options.get("num_ctas", 1) != 1 or threads > 1024:
        return False
    # A thread spills what it cannot hold, except for the accumulator of one matrix instruction.
    for dot in ops_in(lowered.program, Primitive.DOT) if threads > 256 and target.capability >= 90 else ():
        if min(dot.operands[1].shape[-1], 256) // 2 + _SPARE_REGISTERS > _REGISTERS // threads:
            return False
    if not _is_known(unit, lowered) or any(map(_misuses_fp8, ops_in(lowered.program))):
        return False
    return all(_assembles_anywhere(unit, assembly) for assembly in lowered.assembly)


def _bytes(tile: Register) -> int:
    return math.prod(tile.shape) * max(tile.dtype.bits // 8, 1)


def may_pipeline(loop: Loop, lowered: Lowered) -> bool:
    """Without a `num_stages` of its own, a loop is pipelined only for the sake of a matrix product."""
    if loop.stages is not None:
        return loop.stages > 1
    return bool(ops_in(loop.body, Primitive.DOT)) or not {"flatten", "tl.dot_scaled"}.isdisjoint(lowered.features)


def _scratch(block: Block, lowered: Lowered, threads: int) -> Iterator[int]:
    """For each operation: the bytes that it takes to pass its tiles between threads, as to change their layout."""
    reshapes = not _names(_RESHAPING).isdisjoint(lowered.features)
    for op in ops_in(block):
        if op.primitive is Primitive.DOT and op.result:  # An operand that it widens may be laid out anew first.
            yield from (4 * math.prod(tile.shape) for tile in op.operands if tile.dtype != op.result.dtype)
        tiles = op.operands if op.primitive is Primitive.COMBINE else [op.result] if op.result else []
        for tile in tiles[:1]:
            # A plain address is computed anew in each layout that needs it.
            is_index = tile.dtype.is_integer and tile not in dataflow.loaded(lowered.program)
            width, count = 4 if is_index else max(tile.dtype.bits // 8, 4), math.prod(tile.shape)
            is_vector = max(tile.shape, default=1) == count and not reshapes
            passes_in_rounds = is_vector and op.primitive not in (Primitive.SCAN, Primitive.COMBINE)
            partial_sums = count // 32 if is_vector else count
            yield len(tiles) * width * (min(count, threads * _VECTOR) if passes_in_rounds else partial_sums)


def _moments(block: Block, clock: Iterator[int]) -> Iterator[tuple[Statement, int]]:
    """When each statement runs. The compiler moves code about within a loop or a branch, so that is one moment."""
    for statement in block:
        if isinstance(statement, Call):
            yield from _moments(statement.body, clock)
        else:
            yield from zip(statements((statement,)), itertools.repeat(next(clock)))


def _live_operands(unit: Unit, lowered: Lowered, facts: Facts) -> int:
    """The most bytes of matrices that wait at once, each from its first load to its product.

    The compiler merges equal loads, so a load counts from the first that may be equal to it.
    """
    program, moments = lowered.program, dict(_moments(lowered.program, itertools.count()))
    loads = ops_in(program, Primitive.LOAD)
    accesses = accesses_in_isolation(program, unit.variant.grid, facts, tuple(unit.buffers.values()))

    def may_merge(a: Op, b: Op) -> bool:
        if (a.attribute.buffer, a.operands[0].shape) != (b.attribute.buffer, b.operands[0].shape):
            return False
        return not (
            a in accesses and b in accesses and facts.box.decide(~equal(accesses[a].offset, accesses[b].offset))
        )

    starts: dict[Register, int] = {}
    for load in loads:
        start = next(moments[other] for other in loads if other is load or may_merge(other, load))
        starts.update({tile: min(start, starts.get(tile, start)) for tile in dataflow.carriers(program, load)})
    lives = [
        (starts.get(t, 0), moments[dot], _bytes(t)) for dot in ops_in(program, Primitive.DOT) for t in dot.operands
    ]
    return max(sum(size for start, end, size in lives if start <= now <= end) for _, now, _ in lives)


def surely_fits(unit: Unit, lowered: Lowered, facts: Facts) -> bool:
    """Whether it asks for no more shared memory, or tensor memory, than the device has."""
    options, target = unit.variant.options, unit.plan.target
    if not _is_known(unit, lowered):
        return False
    warps, stages = (options.get(name, DEFAULTS[name]) for name in ("num_warps", "num_stages"))
    pairs = [dot.operands for dot in ops_in(lowered.program, Primitive.DOT)]
    # Each accumulator may be buffered twice, and a left operand may be kept there too.
    columns = (-(-left.shape[-2] // 128) * (2 * right.shape[-1] + left.shape[-1]) for left, right in pairs)
    if target.capability >= 100 and sum(columns) > _TENSOR_COLUMNS:
        return False
    peak = max(_scratch(lowered.program, lowered, 32 * warps), default=0)
    copies = _copies(lowered.program)
    staged = set(copies)  # Each has a buffer of its own, unless the pipeliner gives it several.
    for loop in (s for s in statements(lowered.program) if isinstance(s, Loop) and may_pipeline(s, lowered)):
        fetched = sum(_bytes(op.out) for op in ops_in(loop.body, Primitive.LOAD))
        staged.difference_update(ops_in(loop.body, Primitive.LOAD))
        buffers = fetched * max(loop.stages or stages, 1)
        peak = max(peak, buffers + max(_scratch(loop.body, lowered, 32 * warps), default=0))
    peak += sum(_bytes(op.result or op.operands[2]) for op in staged) + _ALIGNMENT * len(copies)
    operands, room = [_bytes(left) + _bytes(right) for left, right in pairs], target.shared_memory - peak - _SLACK
    if sum(operands) <= room:
        return True
    # The products of an unrolled loop take turns in the same memory.
    return 0 < _GAPS * max(operands, default=0) <= room and _GAPS * _live_operands(unit, lowered, facts) <= room
