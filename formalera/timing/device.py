"""A GPU's timer, and its peak bandwidth and throughput."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from formalera.engine.ir.cost import Cost

# Dense 16-bit tensor-core operations of one multiprocessor in one cycle, by compute capability.
OPERATIONS_PER_CYCLE = {(8, 0): 2048, (8, 6): 1024, (8, 9): 1024, (9, 0): 4096, (10, 0): 8192}


@dataclass(frozen=True, slots=True)
class DeviceLimits:
    name: str
    bandwidth: float  # Bytes a second.
    throughput: float | None  # 16-bit operations a second, at the highest clock. None if the chip is not listed.
    cache: int  # Bytes of L2.

    def arithmetic_time(self, cost: Cost, bits: int) -> float:
        """Tensor cores go twice as fast on operands of half the width."""
        return cost.operations * bits / 16 / self.throughput if self.throughput else 0.0

    def roofline(self, cost: Cost, bits: int) -> float:
        return max(cost.bytes / self.bandwidth, self.arithmetic_time(cost, bits))

    def floor(self, cost: Cost, bits: int) -> float:
        """Below the roofline: the last writes may still be in the cache, and operands may be narrowed to 16 bits."""
        return max((cost.bytes - self.cache) / self.bandwidth, self.arithmetic_time(cost, min(bits, 16)))


Step = Callable[[], object]


@dataclass(frozen=True, slots=True)
class TimingDevice:
    device: str
    limits: DeviceLimits
    seconds: Callable[[list[Step], int, Step], float]  # (steps, runs, what to do before each run) -> the median
    compile: Callable[[Callable[..., object]], Callable[..., object]]
