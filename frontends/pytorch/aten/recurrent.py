"""One layer of an RNN, a GRU or an LSTM, in one direction, as a scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from formalera.domains.terms import ONE, Term, const, equal, reals, scans, select, substitute, var, within_box
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, require, tabulate, working
from formalera.frontends.pytorch.aten.floats import operand, stored
from formalera.frontends.pytorch.aten.pointwise import maximum, sigmoid
from formalera.frontends.pytorch.aten.table import rules

Numbers = Sequence[Formula]  # Of no dimensions.
Cell = Callable[[Numbers, Numbers, Numbers], Numbers]  # From the input's gates, the state's gates and the state.
_ROW, _STEP, _WHICH, _UNIT, _TERM = map(var, ("@row", "@step", "@which", "@unit", "@term"))


def _gru(x: Numbers, h: Numbers, state: Numbers) -> Numbers:
    reset, keep = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    new = (x[2] + reset * h[2]).map("tanh")
    return [new + keep * (state[0] - new)]


def _lstm(x: Numbers, h: Numbers, state: Numbers) -> Numbers:
    admit, keep, new, show = (a + b for a, b in zip(x, h, strict=True))
    cell = sigmoid(keep) * state[1] + sigmoid(admit) * new.map("tanh")
    return [sigmoid(show) * cell.map("tanh"), cell]


def _gates(vector: Formula, weight: Formula, bias: Formula | None, count: int, units: Term) -> Numbers:
    """Of one unit. cuDNN reads the operands as a convolution's."""
    vector, weight = operand(vector, "conv"), operand(weight, "conv")
    require(equal(weight.sizes[0], count * units) & equal(weight.sizes[1], vector.sizes[0]), "a weight does not fit")

    def gate(row: Term) -> Formula:
        product = reals.multiply(weight[[row, _TERM]], vector[[_TERM]])
        total = reals.total([_TERM], within_box([_TERM], vector.sizes), product)
        return Formula((), working(weight.dtype), total if bias is None else reals.add(total, bias[[row]]))

    return [gate(number * units + _UNIT) for number in range(count)]


def _layer(
    cell: Cell,
    gates: int,
    x: Formula,
    hx: Formula | Sequence[Formula],
    params: Sequence[Formula],
    has_biases: bool,
    num_layers: int,
    dropout: Any,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Formula, ...]:
    """The output, then each last state. Dropout acts only between layers."""
    if num_layers != 1 or bidirectional or len(params) != (4 if has_biases else 2):
        raise NoFormula("with several layers, two directions or a projection")
    starts, (w_x, w_h) = [hx] if isinstance(hx, Formula) else hx, params[:2]
    b_x, b_h = params[2:] if has_biases else (None, None)
    time, units, several = int(batch_first), starts[0].sizes[2], len(starts) > 1
    require(equal(starts[0].sizes[1], x.sizes[1 - time]), "the state's batch is not the input's")

    def place(which: int, unit: Term) -> list[Term]:
        return [const(which), unit] if several else [unit]

    def joined(terms: Sequence[Term]) -> Term:
        return select(equal(_WHICH, 1), terms[1], terms[0]) if several else terms[0]

    def after(count: Term, row: Term, which: int, unit: Term) -> Term:
        given = tabulate(x.sizes[2:], x.dtype, lambda at: x[[_ROW, _STEP, *at] if time else [_STEP, _ROW, *at]])
        hidden = tabulate([units], x.dtype, lambda at: scans.previous(_STEP, place(0, at[0])))
        state = [Formula((), x.dtype, scans.previous(_STEP, place(n, _UNIT))) for n in range(len(starts))]
        new = cell(_gates(given, w_x, b_x, gates, units), _gates(hidden, w_h, b_h, gates, units), state)
        variables, sizes = ([_WHICH, _UNIT], [const(2), units]) if several else ([_UNIT], [units])
        first = joined([start[[const(0), _ROW, _UNIT]] for start in starts])
        scan = scans.scan(_STEP, variables, sizes, first, joined([stored(part, x.dtype).element for part in new]))
        return scans.state(substitute(scan, {_ROW: row}), count, place(which, unit))

    def last(which: int, at: Index) -> Term:
        return after(x.sizes[time], at[1], which, at[2])

    output = tabulate([*x.sizes[:2], units], x.dtype, lambda at: after(at[time] + 1, at[1 - time], 0, at[2]))
    return output, *(tabulate([ONE, *start.sizes[1:]], x.dtype, partial(last, n)) for n, start in enumerate(starts))


rules(
    {
        "rnn_tanh": partial(_layer, lambda x, h, state: [(x[0] + h[0]).map("tanh")], 1),
        "rnn_relu": partial(_layer, lambda x, h, state: [maximum(x[0] + h[0], 0)], 1),
        "gru": partial(_layer, _gru, 3),
        "lstm": partial(_layer, _lstm, 4),
    }
)
