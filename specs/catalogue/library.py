"""Finds nodes by their id: `model@version:path`, or `file.py:path`, with `+` between the paths of a fused run."""

from __future__ import annotations

import difflib
import os
import re
import runpy
from collections.abc import Iterable
from functools import cache, lru_cache, partial
from pathlib import Path

from formalera.domains.terms.printing import show
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.specs.catalogue.running import UnknownSpec, blaming, is_file, limited, require_an_end
from formalera.specs.models import MODELS
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.model import Model, Node

_PUBLISHED = {model.id: model for model in MODELS}
_LAYER = re.compile(r"\[(-?[0-9]{1,18})\]")


def beside(spec_id: str, folder: Path) -> str:
    """An id that was written in a file of `folder`, as the working directory sees it."""
    name, _, paths = spec_id.rpartition(":")
    return f"{os.path.relpath(folder / os.path.expanduser(name))}:{paths}" if is_file(name) else spec_id


def model_named(name: str) -> Model:
    if is_file(name):
        require_an_end(name, partial(model_named, name))
        try:
            path = Path(name).expanduser().resolve()
            return _from_file(path, path.read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            cause = f"cannot read the spec file {name}: {getattr(error, 'strerror', error)}"
            raise error if isinstance(error, UnknownSpec) else UnknownSpec(cause) from None
    if name not in _PUBLISHED:
        raise UnknownSpec(f"no model is named {name!r}; the nearest is {_nearest(name, _PUBLISHED)!r}")
    return _PUBLISHED[name]


def spec_ids(model: str | None = None) -> list[str]:
    return [f"{name}:{node.path}" for name in ([model] if model else _PUBLISHED) for node in model_named(name).nodes]


def find(spec_id: str) -> tuple[Model, tuple[Node, ...]]:
    name = spec_id.rpartition(":")[0]
    if not (is_file(name) or name in _PUBLISHED):
        raise _misspelt(spec_id, spec_ids())
    return model_named(name), tuple(_node(name, path) for path in _paths(spec_id))


def _paths(spec_id: str) -> list[str]:
    return [path.strip() for path in spec_id.rpartition(":")[2].split("+")]


def load(spec_id: str) -> Spec:
    require_an_end(spec_id, partial(load, spec_id))
    with blaming(spec_id), limited(None):
        return _spec(spec_id, *find(spec_id))


def describe(spec_id: str) -> str:
    """The definition, as maths."""
    spec, (_, nodes) = load(spec_id), find(spec_id)
    if len(nodes) == 1:
        return f"{spec_id}\n{nodes[0].definition.describe()}"
    header = [spec_id, f"inputs   {_declared(spec.signature.tensors)}", f"outputs  {_declared(spec.outputs)}"]
    return "\n\n".join(["\n".join(header), *(f"{n.path}: {n.flow}\n{n.definition.describe()}" for n in nodes)])


def _declared(tensors: Iterable[Buffer | SpecOutput]) -> str:
    return ", ".join(f"{t.name}: {t.dtype}[{', '.join(map(show, t.sizes))}]" for t in tensors)


@lru_cache(maxsize=1 << 10)
def _spec(spec_id: str, model: Model, nodes: tuple[Node, ...]) -> Spec:
    for node in nodes:
        with blaming(spec_id, node.made_at):
            _ = node.definition
    if len(nodes) == 1:
        return nodes[0].definition.spec(spec_id)
    from formalera.specs.catalogue import fusion, graph  # One node loads without networkx.

    wiring, runs = graph.runs(model, nodes)
    named = {n: int(found[1]) for n, path in enumerate(_paths(spec_id)) if (found := _LAYER.search(path))}
    if not any(all(steps[n].layer == layer for n, layer in named.items()) for steps in runs):
        example = "+".join(step.node.path.replace("*", str(step.layer)) for step in runs[0])
        raise SpecError(f"these nodes do not run together in the layers named; one run is {example}")
    return fusion.fused(spec_id, nodes, wiring)


@cache
def _from_file(path: Path, contents: bytes) -> Model:
    """The contents are only a key: an edited file runs again."""
    with blaming(str(path)):
        model = runpy.run_path(str(path)).get("MODEL")
    if not isinstance(model, Model):
        raise UnknownSpec(f"{path} does not define MODEL = Model(name, version, nodes)")
    return model


def _node(name: str, path: str) -> Node:
    general, layer = _LAYER.sub("[*]", path, count=1), _LAYER.search(path)
    node = next((node for node in model_named(name).nodes if node.path == general), None)
    if node is None:
        raise _misspelt(f"{name}:{path}", spec_ids(name))
    if layer and int(layer[1]) not in node.layers:
        raise UnknownSpec(
            f"'{name}:{path}' names layer {layer[1]}, but this node is in layers {_listed(sorted(node.layers))}; "
            f"'{name}:{general}' names them all"
        )
    return node


def _listed(layers: list[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers if len(layers) < 7 else [*layers[:5], "...", layers[-1]]))


def _misspelt(spec_id: str, known: Iterable[str]) -> UnknownSpec:
    nearest = _nearest(_LAYER.sub("[*]", spec_id, count=1), known)
    return UnknownSpec(f"no spec is named {spec_id!r}; the nearest is {nearest!r}")


def _nearest(name: str, known: Iterable[str]) -> str:
    """The first of those that end in it, or else of those that are most like it."""
    return max(known, key=lambda other: (other.endswith(name), difflib.SequenceMatcher(None, other, name).ratio()))
