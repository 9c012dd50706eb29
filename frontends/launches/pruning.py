"""Which configs an autotuner may use for a launch.

The tuner caches its choice under a key, so a config that pruning would drop at these sizes is still
used if it won at others with the same key. Pruning counts only if it depends on nothing but the key.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from formalera.domains.terms.polynomials import ONE, monomials
from formalera.engine.ir.placement import is_placement
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.symbolic import term_of

_IN_EVERY_KEY = ("dtype", "device", "element_size", "itemsize")


class _OutsideKey(BaseException):
    pass


class _Hidden:
    """An argument that is not in the key."""

    def __init__(self, value: Any, touched: list[bool]) -> None:
        self._touched = touched
        if isinstance(value, torch.Tensor):
            vars(self).update((name, getattr(value, name)) for name in _IN_EVERY_KEY)

    def _touch(self, *args: Any) -> NoReturn:
        self._touched.append(True)
        raise _OutsideKey

    __getattr__ = __bool__ = __eq__ = __hash__ = __repr__ = _touch


def _key_fixes_sizes(tuner: Any, arguments: Mapping[str, Any]) -> bool:
    guards = active_guards()
    terms = [term_of(arguments[name]) for name in tuner.keys if isinstance(arguments.get(name), torch.SymInt)]
    moving = [monomials(term).keys() - {ONE} for term in terms]
    has_zero = any(type(arguments.get(name)) is int and not arguments[name] for name in tuner.keys)
    sizes = (size for size, n in guards.example.items() if not is_placement(size) and (n or not has_zero))
    return all({size} in moving for size in sizes)  # A size of 0 is in the key as a plain number.


def survivors(tuner: Any, named: Mapping[str, Any], kwargs: Mapping[str, Any]) -> list[Any]:
    def prune(named: Mapping[str, Any], kwargs: Mapping[str, Any]) -> list[Any]:
        with patched([(tuner, "nargs", dict(named))]):
            return list(tuner.prune_configs(dict(kwargs)))

    def hide(arguments: Mapping[str, Any]) -> dict[str, Any]:
        shown = {*tuner.keys, *(name for name, value in arguments.items() if value is None)}
        return {k: v if k in shown or k not in tuner.arg_names else _Hidden(v, touched) for k, v in arguments.items()}

    if _key_fixes_sizes(tuner, {**named, **kwargs}):
        return prune(named, kwargs)
    touched: list[bool] = []
    try:
        configs = prune(hide(named), hide(kwargs))
        if not touched:
            return configs
    except (_OutsideKey, TypeError):  # Arithmetic on a hidden argument is a TypeError.
        pass
    return list({id(config): config for config in (*tuner.configs, *prune(named, kwargs))}.values())
