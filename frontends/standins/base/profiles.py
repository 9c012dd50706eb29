"""The GPUs that device queries can answer as."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType

from formalera.engine.ir.plan import Target


@dataclass(frozen=True, slots=True)
class Profile:
    model: str
    name: str  # As the driver gives it.
    capability: tuple[int, int]
    threads: int  # On one multiprocessor.
    shared_memory: int  # The most bytes that one program can ask for.
    multiprocessors: int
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
_SM80, _SM89 = ((8, 0), 2048, 163 << 10), ((8, 9), 1536, 99 << 10)
_SM90, _SM100 = ((9, 0), 2048, 227 << 10), ((10, 0), 2048, 227 << 10)
_PROFILES = (
    Profile("H100", "NVIDIA H100 80GB HBM3", *_SM90, 132, 50 << 20, 85_017_493_504, (1_980_000, 2_619_000), 5120),
    Profile("H200", "NVIDIA H200", *_SM90, 132, 60 << 20, 150_109_880_320, (1_980_000, 3_201_000), 6016),
    Profile("B200", "NVIDIA B200", *_SM100, 148, 132_644_864, 182_631 << 20, (1_965_000, 3_996_000), 7680),
    Profile("A100", "NVIDIA A100-SXM4-80GB", *_SM80, 108, 40 << 20, 79 << 30, (1_410_000, 1_593_000), 5120),
    Profile("L40S", "NVIDIA L40S", *_SM89, 142, 96 << 20, 45_589 << 20, (2_520_000, 9_001_000), 384),
    Profile("RTX4090", "NVIDIA GeForce RTX 4090", *_SM89, 128, 72 << 20, 23 << 30, (2_520_000, 10_501_000), 384),
)
DEVICES: Mapping[str, Profile] = MappingProxyType({profile.model.lower(): profile for profile in _PROFILES})
DEFAULT_DEVICE = "h100"
STANDING_IN: ContextVar[Profile | None] = ContextVar("standing_in", default=None)


def profile_of(device: str) -> Profile:
    if device.lower() not in DEVICES:
        raise ValueError(f"there is no device {device!r}; the devices are {', '.join(DEVICES)}")
    return DEVICES[device.lower()]


def current_gpu() -> Profile:
    return STANDING_IN.get() or profile_of(DEFAULT_DEVICE)
