"""What to do about a finding, by its code. docs/help.md says more."""

from formalera.engine.ir.verdict import Code

_BARRIER = "put `tl.debug_barrier()` between the two accesses"

HELP: dict[str, str] = {
    Code.OUT_OF_BOUNDS: "Mask the access, or correct its stride or the grid. Declare the range of a loaded index.",
    Code.OVERFLOW: "Widen before you multiply, as in `pid.to(tl.int64) * stride`, or bound the sizes.",
    Code.NEGATIVE_DIVISION: "Keep both operands of `//` and `%` at 0 or above.",
    Code.DIVISION_BY_ZERO: "Guard the divisor, or declare its range.",
    Code.BAD_STEP: "Make the loop's step positive, or declare its range.",
    Code.UNDEFINED_VALUE: "Give the masked load an `other`, or drop those lanes with `tl.where`.",
    Code.UNINITIALISED_READ: "Write the buffer first, or allocate it with `torch.zeros`.",
    Code.FALSE_PROMISE: "Remove the hint, or make it true. A descriptor has rules for its alignment and strides too.",
    Code.CANNOT_LAUNCH: "The witness says why. Smaller tiles or fewer stages often help.",
    Code.GRID_LIMIT: "Put the long axis of the grid first, or loop. The other two stop at 65535.",
    Code.RACE_BETWEEN_PROGRAMS: "Give each element one program, use an atomic, or split the work into two launches.",
    Code.RACE_BETWEEN_LANES: f"Give each element one lane, or {_BARRIER}.",
    Code.RACE_BETWEEN_WARPS: f"Keep the value in a variable, or {_BARRIER}.",
    Code.RACE_WITH_PREFETCH: f"Keep the value in a variable, or {_BARRIER}.",
    Code.WRONG_VALUE: "Compare the suspect line with the spec. For a NaN, look for a fully masked block.",
    Code.WRONG_INITIAL_WEIGHTS: "Make the weight as `Model` does, or pass --copy-weights if your harness copies it.",
    Code.UNWRITTEN_OUTPUT: "Look for a grid that rounds down, or a mask that is too tight.",
    Code.AUTOTUNE_LEFTOVERS: "Name the tensor in the tuner's `reset_to_zero` or `restore_value`.",
    Code.PLUGIN: "See the plug-in that the message names.",
    Code.NARROW_FORMAT: (
        'Compute in float32, and cast once at the store. For tf32, use `input_precision="ieee"` or --allow-tf32.'
    ),
    Code.UNSTABLE: "Subtract a maximum before `exp`, and a mean before squaring. Or declare the inputs' ranges.",
    Code.CHANGED_INPUT: "Write to a new tensor, or allow it with --mutates.",
    Code.WRONG_OUTPUT_TYPE: "Return the shapes and dtypes that the spec or the reference does, in the same order.",
    Code.RAISES: "Fix the error, or leave out the sizes that the function rejects on purpose.",
    Code.KEEPS_STATE: "Make a second call on the same tensors do what the first did.",
    Code.TORCH_DOES_THE_WORK: "Move the arithmetic into a kernel, or allow it with --allow-torch.",
    Code.GATE_RULE: "Keep to the gate's rule that the message names.",
}
