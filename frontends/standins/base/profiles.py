"""The GPUs that device queries can answer as."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from formalera.engine.ir.plan import Target


@dataclass(frozen=True, slots=True)
class Profile:
    model: str
    name: str  # As the driver gives it.
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # On one multiprocessor.
    shared_memory: int  # The most bytes that one program can ask for.
    cache: int  # Bytes of L2.
    memory: int
    clocks: tuple[int, int]  # Of the multiprocessors and of the memory, in kHz.
    bus_width: int

    @property
    def assumption(self) -> str:
        capability = "{}.{}".format(*self.capability)
        return f"device queries answer as an {self.model} (compute capability {capability}, {self.multiprocessors} SMs)"

    @property
    def target(self) -> Target:
        capability = 10 * self.capability[0] + self.capability[1]
        f32_default, compile_all = map(os.environ.get, ("TRITON_F32_DEFAULT", "FORMALERA_COMPILE_ALL"))
        return Target(self.model, capability, self.shared_memory, f32_default or None, compile_all == "1")


# The limits are those of NVIDIA's tuning guides for each capability. The rest is what each model's driver reports.
_MIB = 1 << 20
_PROFILES = (
    Profile(
        "H100",
        "NVIDIA H100 80GB HBM3",
        (9, 0),
        132,
        2048,
        227 << 10,
        50 * _MIB,
        85_017_493_504,
        (1_980_000, 2_619_000),
        5120,
    ),
    Profile(
        "H200", "NVIDIA H200", (9, 0), 132, 2048, 227 << 10, 60 * _MIB, 150_109_880_320, (1_980_000, 3_201_000), 6016
    ),
    Profile(
        "B200", "NVIDIA B200", (10, 0), 148, 2048, 227 << 10, 132_644_864, 182_631 * _MIB, (1_965_000, 3_996_000), 7680
    ),
    Profile(
        "A100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163 << 10, 40 * _MIB, 79 << 30, (1_410_000, 1_593_000), 5120
    ),
    Profile("L40S", "NVIDIA L40S", (8, 9), 142, 1536, 99 << 10, 96 * _MIB, 45_589 * _MIB, (2_520_000, 9_001_000), 384),
    Profile(
        "RTX4090",
        "NVIDIA GeForce RTX 4090",
        (8, 9),
        128,
        1536,
        99 << 10,
        72 * _MIB,
        23 << 30,
        (2_520_000, 10_501_000),
        384,
    ),
)
DEVICES: Mapping[str, Profile] = MappingProxyType({profile.model.lower(): profile for profile in _PROFILES})
DEFAULT_DEVICE = "h100"


def profile_of(device: str) -> Profile:
    if device.lower() not in DEVICES:
        raise ValueError(f"there is no device {device!r}; the devices are {', '.join(DEVICES)}")
    return DEVICES[device.lower()]
