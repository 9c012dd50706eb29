"""The GPUs that device queries can answer as."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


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


_PROFILES = (
    Profile(
        "H100",
        "NVIDIA H100 80GB HBM3",
        (9, 0),
        132,
        2048,
        232448,
        50 << 20,
        85_017_493_504,
        (1_980_000, 2_619_000),
        5120,
    ),
    Profile(
        "A100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 166912, 40 << 20, 79 << 30, (1_410_000, 1_593_000), 5120
    ),
    Profile("L40S", "NVIDIA L40S", (8, 9), 142, 1536, 101376, 96 << 20, 44 << 30, (2_520_000, 9_001_000), 384),
    Profile(
        "RTX4090",
        "NVIDIA GeForce RTX 4090",
        (8, 9),
        128,
        1536,
        101376,
        72 << 20,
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
