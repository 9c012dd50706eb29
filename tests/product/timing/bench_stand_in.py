"""A timer for a machine with no GPU. Kernels run in Triton's interpreter, and its clock gives set readings."""

import os

os.environ["TRITON_INTERPRET"] = "1"

from formalera.timing import process
from formalera.timing.device import DeviceLimits, TimingDevice


def clock(steps, runs, reset):
    reset()
    for step in steps:
        step()
    return 2e-6 if "Interpreted" in repr(steps) or "KernelInterface" in repr(steps) else 5e-6


def main(channel):
    limits = DeviceLimits("a <stand-in>", float(os.environ["BANDWIDTH"]), 1e12, 0)
    process.run(channel, TimingDevice("cpu", limits, clock, lambda call: call))
