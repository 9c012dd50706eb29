"""Finds a node by its id, `model@version:path`."""

from __future__ import annotations

import difflib
import re
from functools import cache

from formalera.engine.spec import Spec
from formalera.specs.model import Node
from formalera.specs.models import MODELS

_NODES = {spec_id: node for model in MODELS for spec_id, node in model.by_id.items()}
_LAYER = re.compile(r"\[(-?[0-9]{1,18})\]")


class UnknownSpec(ValueError):
    """An id that names no node."""


def spec_ids() -> list[str]:
    return list(_NODES)


@cache
def load(spec_id: str) -> Spec:
    return _find(spec_id).define().spec(spec_id)


def describe(spec_id: str) -> str:
    """The node's definition, as maths."""
    return f"{spec_id}\n{_find(spec_id).define().describe()}"


def _find(spec_id: str) -> Node:
    general = _LAYER.sub("[*]", spec_id, count=1)
    node = _NODES.get(general)
    if node is None:
        (nearest,) = difflib.get_close_matches(general, _NODES, n=1, cutoff=0)
        raise UnknownSpec(f"no spec is named {spec_id!r}; the nearest is {nearest!r}")
    layer = _LAYER.search(spec_id)
    if layer and int(layer[1]) not in node.layers:
        steps = f" in steps of {node.layers.step}" if node.layers.step > 1 else ""
        raise UnknownSpec(
            f"{spec_id!r} names layer {layer[1]}, but this node is in layers "
            f"{node.layers[0]} to {node.layers[-1]}{steps}; {general!r} names them all"
        )
    return node
