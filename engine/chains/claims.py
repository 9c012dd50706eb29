"""What a chain is given and must leave. All of it is named by one run of the model, on the whole sequence so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from formalera.domains.terms import ZERO, Term
from formalera.engine.interpret.memory import input_element
from formalera.engine.ir.plan import View
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec


@dataclass(frozen=True, slots=True, eq=False)
class ModelValue:
    """A tensor of the model's run. A "number" is an input whose every element is the number of its token."""

    tensor: Buffer  # Over the model's sizes. No other has its name.
    kind: Literal["flow", "number", "weight", "state"]
    axis: int | None = None  # Along which the tokens lie.

    @property
    def name(self) -> str:
        return self.tensor.name

    def element(self, indices: Sequence[Term], before: Term) -> Term:
        """With this many tokens left out at the front. For a state: as those leave it, and it starts as zeros."""
        if self.kind == "state":
            return ZERO if before is ZERO else input_element(self.tensor, (before, *indices))
        at = [index + before if dim == self.axis else index for dim, index in enumerate(indices)]
        return at[self.axis] if self.kind == "number" and self.axis is not None else input_element(self.tensor, at)


@dataclass(frozen=True, slots=True, eq=False)
class NodeUse:
    """A place in the graph where a spec holds: of these inputs, it gives these outputs.

    Each of its tensors has the latest tokens, as many as fit. A state goes in as it is before those of `window`.
    """

    name: str
    spec: Spec
    inputs: tuple[ModelValue, ...]
    outputs: tuple[ModelValue | None, ...]
    sizes: Mapping[Term, Term]  # What the spec's sizes must be, but for the window.
    window: Term | None = None  # A size that may be any number of tokens, since the nodes are proved to split.


@dataclass(frozen=True, slots=True)
class ChainSlot:
    """A tensor of the call. It starts with the tokens from `start` to before `end`, or is the state after `end`."""

    tensor: Buffer
    value: ModelValue | None  # None if it may hold anything.
    start: Term
    end: Term

    @property
    def before(self) -> Term:
        return self.end if self.value and self.value.kind == "state" else self.start

    def held(self, view: View) -> View:
        """The part of the tensor that has those tokens."""
        axis = self.value.axis if self.value else None
        sizes = tuple(self.end - self.start if dim == axis else size for dim, size in enumerate(view.sizes))
        return View(view.buffer, view.offset, sizes, view.strides)


@dataclass(frozen=True, slots=True)
class ChainClaim:
    """A Plan's outputs are the results, then the entries of the cache, and then the weights as it leaves them."""

    signature: Signature
    inputs: tuple[ChainSlot, ...]
    cache: Mapping[str, ChainSlot]  # Before the call, by key.
    weights: Mapping[str, ChainSlot]
    results: tuple[ChainSlot, ...]
    kept: Mapping[str, ChainSlot]  # The cache after it.
    token: Term | None  # The model's size, if it has just one.
    length: Term  # Of the sequence after the call.
    steps: tuple[NodeUse, ...]  # The model's program.
    uses: Mapping[str, Sequence[NodeUse]]  # By the id of a spec.

    @property
    def given(self) -> tuple[ChainSlot, ...]:
        return *self.inputs, *self.cache.values(), *self.weights.values()

    @property
    def wanted(self) -> tuple[ChainSlot, ...]:
        return *self.results, *self.kept.values()


def entire(tensor: Buffer) -> View:
    return View(tensor.name, ZERO, tensor.sizes, tensor.strides)
