"""Runs code that has no annotations, with no GPU, and records the launches that it makes.

Torch operations run for real on the CPU. Kernels do not run, so what they write has no value.

- `tensors` presents CPU tensors as CUDA ones, and knows which of them have values.
- `snapshots` turns one launch into a signature and a trace; `contents` describes its integer tensors.
- `recorder` intercepts the launches.
"""

from formalera.frontends.recording.recorder import Recorder
from formalera.frontends.recording.snapshots import Recorded, undecided
from formalera.frontends.recording.tensors import NeedsGpu

__all__ = ["NeedsGpu", "Recorded", "Recorder", "undecided"]
