"""Runs torch on formulas. Composite operators are taken whole where they have a rule, so that no branch of torch's
on a layout or on a size of 1 splits the domain.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import FALSE, ZERO, Term, TermOp, all_of, equal
from formalera.engine.ir import operators
from formalera.frontends.pytorch.aten import RULES, bits, layers, movement, name_of, views
from formalera.frontends.pytorch.aten.arrays import Formula, NoFormula, require
from formalera.frontends.pytorch.aten.views import MAY_COPY, Lens
from formalera.frontends.pytorch.steps import dispatch, legality
from formalera.frontends.pytorch.steps.counts import counted
from formalera.frontends.pytorch.steps.operations import ESCAPES, ON_CUDA, READS_VALUES, on_stand_in, python_body
from formalera.frontends.references.attention import differentiable_attention
from formalera.frontends.references.contents import HostCopy, ValueList, number_in
from formalera.frontends.references.iterables import Iterables
from formalera.frontends.references.loops import Loops
from formalera.frontends.references.masks import Masks
from formalera.frontends.references.ordered import ORDERED, lies_below
from formalera.frontends.references.values import TensorValue, Values, may_alias, stand_in
from formalera.frontends.standins.base.recording import Recording, refuse
from formalera.frontends.standins.sizes.guards import NEEDS_A_NUMBER, active_guards
from formalera.frontends.standins.sizes.symbolic import term_of
from formalera.frontends.standins.tensors.memory import DTYPES, tensors_in

aten = torch.ops.aten
NEEDS_PLAIN_SIZES = "an operator that torch defines only for plain sizes is not modelled"
_READS = {"item": None, "__int__": int, "__index__": int, "__bool__": bool, "is_nonzero": bool}
_TAKE_A_DOUBLE = frozenset({"layer_norm", "rms_norm", "group_norm", "scaled_dot_product_attention"})
_TOKEN = 0.0012345678987654321
_INDICES = (torch.int32, torch.int64)
_ABOUT_LAYOUT = frozenset({"stride", "is_contiguous", "storage_offset", "data_ptr", "dim_order"})
_REFUSED = (READS_VALUES | ESCAPES | _ABOUT_LAYOUT) - {"nonzero"}


def _dimensions(part: Any) -> int:
    """How many a part of an index takes."""
    is_mask = isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8)
    return part.dim() if is_mask else not isinstance(part, bool | None)


def _selected(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the symbolic integers of an index, each of which torch would pin to one value."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(isinstance(part, int | torch.SymInt | slice | EllipsisType | torch.Tensor | None) for part in parts):
        return tensor, index
    while positions := [n for n, part in enumerate(parts) if isinstance(part, torch.SymInt)]:
        before, after = parts[: positions[0]], parts[positions[0] + 1 :]
        from_end = any(part is Ellipsis for part in before)
        skipped = sum(map(_dimensions, after if from_end else before))
        tensor, parts = tensor.select(-1 - skipped if from_end else skipped, parts[positions[0]]), before + after
    return tensor, tuple(parts) or ...


def _operations(name: str, given: dict[str, Any], result: Any) -> Term:
    first = result[0] if isinstance(result, tuple) else result
    if not (RULES[name].arithmetic and isinstance(first, Formula)):
        return ZERO
    if name == "einsum":  # Where labels stand for all its dimensions.
        labels = given["equation"].replace(" ", "").partition("->")[0].split(",")
        pairs = (zip(own, x.sizes, strict=False) for own, x in zip(labels, given["tensors"], strict=True))
        if len(labels) == 2 and "." not in given["equation"]:
            return 2 * operators.elements({label: size for each in pairs for label, size in each}.values())
    operands = [x.sizes for x in tree_leaves([*given.values()]) if isinstance(x, Formula)]
    return operators.operations(name, operands, first.sizes, transposed=given.get("transposed") is True)


class Calls(TorchFunctionMode):
    def __init__(self, recording: Recording, values: Values, iterables: Iterables, loops: Loops | None) -> None:
        self._recording, self._values, self._iterables, self._loops = recording, values, iterables, loops

    def _listed(self, x: Formula) -> Any:
        if not x.rank:
            return number_in(x)
        active_guards().reads_data = True
        rows = ValueList(x, self._iterables.through)
        return rows if self._loops and not self._loops.is_short(x.sizes[0]) else rows.spelt_out()

    def _with_numbers(self, index: Any) -> Any:
        """torch reads a slice's bound, or an index of no dimensions, as a plain integer."""
        if isinstance(index, tuple):
            return tuple(map(self._with_numbers, index))
        if isinstance(index, slice):
            return slice(*map(self._with_numbers, (index.start, index.stop, index.step)))
        is_number = isinstance(index, torch.Tensor) and index.is_meta and not index.dim() and index.dtype in _INDICES
        return number_in(self._values.of(index).read()) if is_number else index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not self._recording.in_host_code:
            return func(*args, **kwargs)
        name = dispatch.function_name(func)
        if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and python_body(func, args, kwargs):
            refuse(f"the custom operator {func} is not modelled")
        with self._recording.running(host_code=False):
            if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
                if name in ON_CUDA:
                    return ON_CUDA[name]()
                if name in _READS:
                    return number_in(self._values.of(args[0]).read(), _READS[name])
                if name == "cpu":
                    return HostCopy(args[0].clone())
                if name == "tolist":
                    return self._listed(self._values.of(args[0]).read())
                if name in _REFUSED:
                    refuse(f"`{name}` of a tensor is not modelled")
                if name == "contiguous":  # torch would answer from the stand-in's strides.
                    return torch.ops.aten.contiguous(args[0]) if torch.is_inference_mode_enabled() else args[0].clone()
                if name in ("__getitem__", "__setitem__"):
                    args = (*_selected(args[0], self._with_numbers(args[1])), *args[2:])
            if torch.is_autocast_enabled("cuda") or torch.get_default_dtype() != torch.float32:
                refuse("torch arithmetic under autocast, or another default dtype, is not modelled")
            if name in ("tensor", "as_tensor") and not isinstance(args[0], torch.Tensor):
                kwargs["device"] = "cuda"
            func, args, kwargs = on_stand_in(name, func, args, kwargs)
            is_attention = name == "scaled_dot_product_attention"
            if is_attention and (result := differentiable_attention(*args, **kwargs)) is not None:
                return result
            return self._with_token(func, args, kwargs) if name in _TAKE_A_DOUBLE else func(*args, **kwargs)

    def _with_token(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch wants a plain float here. It gets a token, which the operator's rule must then be given."""
        floats = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.SymFloat)]
        if len(floats) != 1 or active_guards().meanings.keys().isdisjoint(term_of(floats[0]).free):
            return func(*args, **kwargs)
        self._values.in_transit = floats[0]
        args, kwargs = tree_map_only(torch.SymFloat, lambda _: _TOKEN, (args, kwargs))
        result = func(*args, **kwargs)
        return result if self._values.in_transit is None else refuse(NEEDS_A_NUMBER)


class Operators(dispatch.DispatchMode):
    def __init__(self, recording: Recording, values: Values, loops: Loops | None, *, is_network: bool = False) -> None:
        super().__init__()
        self._loops, self._masks = loops, Masks()
        self._recording, self._values, self._left = recording, values, recording.most_steps
        self.operations = ZERO  # Of arithmetic, so far.
        self.layers = self.others = 0  # How many operators of arithmetic have run.
        self._is_network = is_network

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self._recording.running(host_code=False), torch._C.DisableTorchFunction():
            detail, self._left = "", self._left - 1
            if self._left < 0:
                refuse(f"a call with this many operations is not modelled {LIMITS.cite('reference_operations')}")
            if func is torch.ops.aten.size.default:
                refuse(NEEDS_PLAIN_SIZES)
            if func.overloadpacket.__name__ in ("lift_fresh", "detach_"):
                return args[0]
            if func is aten._local_scalar_dense.default:
                return number_in(self._values.of(args[0]).read())
            if own := self._own_rule(func):
                try:
                    return own(args, kwargs)
                except NoFormula as error:
                    detail = f" {error}".rstrip()
            elif torch.Tag.nondeterministic_seeded not in func.tags:
                with self:
                    result = self._decomposed(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            refuse(f"{func.overloadpacket}{detail} is not modelled")

    def _own_rule(self, func: Any) -> Callable[[Any, dict[str, Any]], Any] | None:
        if func is aten.bincount.default:
            return self._counted
        if func is aten.view.dtype:
            return lambda args, kwargs: self._reinterpreted(*args, **kwargs)
        if rule := self._masks.nonzero if func is aten.nonzero.default else ORDERED.get(str(func)):
            return lambda args, kwargs: self._values.tensor(rule(*self._lowered(args), **self._lowered(kwargs)))
        has_rule = func.namespace == "aten" and name_of(func) in RULES and func is not aten.where.default
        return partial(self._by_rule, func) if has_rule else None

    def _counted(self, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        with self:
            return counted(*args, **kwargs, fits=partial(lies_below, self._lowered(args[0])))

    def _reinterpreted(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        value = self._values.of(tensor)
        result = self._values.tensor(bits.reinterpreted(value.read(), self._lowered(dtype)))
        may_alias(value.cell, self._values.of(result).cell)
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """By torch's own definition in other operators."""
        if dispatch.is_composite(func):
            return func.decompose(*args, **kwargs)
        return decomposition_table[func](*args, **kwargs) if func in decomposition_table else NotImplemented

    def _lowered(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._values.of(value).read()
        if isinstance(value, torch.dtype):
            return DTYPES.get(value) or refuse(f"{value} is not modelled")
        if isinstance(value, dict):
            return {key: self._lowered(part) for key, part in value.items()}
        return [*map(self._lowered, value)] if isinstance(value, list | tuple) else value

    def _by_rule(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, name = func._schema, name_of(func)
        given = dispatch.passed_to(func, args, kwargs)
        out = given.pop("out", None)
        if name in ("stack", "cat", "concat"):
            return self._joined(func, args, kwargs, out, stacking=name == "stack")
        self._check(func, dispatch.arguments_of(func, args, kwargs))
        if name.endswith("dropout") and not (given["train"] and given["p"]):
            return args[0]
        lowered = self._lowered(given)
        for key in ("eps", "scale") if self._values.in_transit is not None else ():
            if lowered.get(key) == _TOKEN:
                lowered[key], self._values.in_transit = self._values.in_transit, None
        result = self._masks.settled(self._masks.result_of(name, lowered) or RULES[name](schema, lowered))
        self._count(name, lowered, result)
        for key, updated in layers.running_statistics(lowered).items():
            self._into(given[key], updated)
        if out is None and not (schema.arguments[0].alias_info and schema.arguments[0].alias_info.is_write):
            tensors = self._tensors(result, args[0], name)
            operands = lowered["tensors"] if name == "einsum" else []
            # With nothing to sum, it gives a view of its one operand.
            if len(operands) == 1 and TermOp.SUM_OVER not in result.element.ops - operands[0].element.ops:
                may_alias(self._values.of(args[1][0]).cell, self._values.of(tensors).cell)
            return tensors
        return self._into(args[0] if out is None else out, result)

    def _count(self, name: str, given: dict[str, Any], result: Any) -> None:
        self.operations += _operations(name, given, result)
        is_layer = operators.is_layer(f"aten.{name}")
        self.layers, self.others = self.layers + is_layer, self.others + (RULES[name].arithmetic and not is_layer)
        if self._is_network and isinstance(result, Formula) and result.element.height > LIMITS.uncut_layers:
            refuse(LIMITS.more_than("uncut_layers", "layers in one formula are not modelled"))

    def _check(self, func: Any, given: dict[str, Any]) -> None:
        if not func.is_view and name_of(func) not in operators.RECURRENT:  # No miniature has their shapes.
            legality.check_call(func, given)
        for target in map(self._values.of, dispatch.written_by(func, given) if legality.minds_overlap(func) else ()):
            sources = [x for x in map(self._values.of, tensors_in(given)) if x.cell is target.cell and x is not target]
            if sources:
                legality.check_overlap(target.window(), [source.window() for source in sources])

    def _joined(self, func: Any, args: Any, kwargs: dict[str, Any], out: Any, *, stacking: bool) -> Any:
        """One of the tensors may stand for all that a loop appended to a list."""
        given = dispatch.arguments_of(func, args, kwargs)
        dim, values = given["dim"], [*map(self._values.of, args[0])]
        if not any(value.cell.series for value in values):
            self._check(func, given)

        def part(value: TensorValue) -> Formula:
            if value.cell.series:
                return value.cell.series(dim, stacking=stacking)
            return views.unsqueeze(value.read(), dim).read(value.read()) if stacking else value.read()

        whole = self._loops and self._loops.series_of(args[0])
        parts = [whole.joined(dim, stacking=stacking)] if whole else [*map(part, values)]
        result = movement.concatenate(parts, dim)
        return self._values.tensor(result) if out is None else self._into(out, result)

    def _into(self, target: torch.Tensor, result: Formula | Lens) -> torch.Tensor:
        if not target.is_meta:
            raise NoFormula("on a constant")
        if isinstance(result, Lens):
            value, shaped = self._values.of(target).viewed(result), stand_in(result.sizes, target.dtype)
            self._values.reshaped.append(value.cell)
            return self._values.hold(target.set_(shaped.untyped_storage(), 0, shaped.shape, shaped.stride()), value)
        held = self._values.of(target)
        sizes = held.read().sizes
        fits = len(sizes) == result.rank
        require(all_of(map(equal, sizes, result.sizes)) if fits else FALSE, "the result does not fit")
        held.write(result.to(DTYPES[target.dtype]))
        return target

    def _tensors(self, result: Any, first: Any, name: str) -> Any:
        if isinstance(result, Formula):
            return self._values.tensor(result)
        if isinstance(result, Lens):
            value, packed = self._values.of(first), name == "contiguous"
            viewed = value.viewed_or_copied(result, packed=packed) if name in MAY_COPY else value.viewed(result)
            return self._values.hold(stand_in(result.sizes, first.dtype), viewed)
        return result and type(result)(self._tensors(part, first, name) for part in result)
