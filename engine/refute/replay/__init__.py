"""The concrete executor that confirms every witness.

It runs the primitives with numpy, one program at a time, and shares no reasoning with the symbolic
engine. Integers wrap at their machine width. Floats stand for the reals: all are computed in one
wide format, and a cast between floats changes nothing. Only the machine's `Arithmetic` rounds.
"""

from formalera.engine.refute.replay.arithmetic import Arithmetic
from formalera.engine.refute.replay.inputs import Inputs
from formalera.engine.refute.replay.memory import Cells, Origin, Replay, Writers
from formalera.engine.refute.replay.patterns import PATTERNS, Pattern, constant_pattern
from formalera.engine.refute.replay.records import ConcreteAccess, Inconclusive, Pid, ProgramRecord, Violation

__all__ = [
    "PATTERNS",
    "Arithmetic",
    "Cells",
    "ConcreteAccess",
    "Inconclusive",
    "Inputs",
    "Origin",
    "Pattern",
    "Pid",
    "ProgramRecord",
    "Replay",
    "Violation",
    "Writers",
    "constant_pattern",
]
