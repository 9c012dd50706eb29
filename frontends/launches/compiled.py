"""What a launch or a warm-up returns. Host code may size a grid by its resources, and launch it as it was compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

from formalera.frontends.standins.base.profiles import current_gpu
from formalera.frontends.standins.base.recording import refuse
from formalera.frontends.standins.tensors.readings import UNMEASURED, Readings

_REGISTERS, _MOST_REGISTERS = 65536, 255  # For one program, and for one thread.


class UnusableKernel:
    def _refuse(self, *args: Any) -> NoReturn:
        refuse("this use of a compiled kernel is not modelled")

    __getattr__ = __getitem__ = _refuse


class _Metadata(UnusableKernel):
    def __init__(self, shared: Callable[[], Any]) -> None:
        self._shared = shared

    @cached_property
    def shared(self) -> Any:
        return self._shared()


class WarmKernel(UnusableKernel):
    """Its registers and its shared memory depend on the compiler, so each is any amount that can be launched."""

    def __init__(
        self, launch: Callable[[Any, Any], None], on_shared: Callable[[], None], warps: int, readings: Readings | None
    ) -> None:
        self._launch, self._on_shared, self._warps, self._readings = launch, on_shared, warps, readings
        self._is_loaded, self._is_used, self.metadata = False, False, _Metadata(self._shared)

    def _amount(self, name: str, most: int) -> Any:
        self._is_used = True
        return self._readings.amount(1, most) if self._readings else refuse(f"{UNMEASURED} (`{name}`) is not modelled")

    def _shared(self) -> Any:
        self._on_shared()
        return self._amount("shared", current_gpu().target.shared_memory)

    def _init_handles(self) -> None:
        self._is_loaded = True

    @cached_property
    def n_regs(self) -> Any:
        if not self._is_loaded:
            self._refuse()
        return self._amount("n_regs", min(_MOST_REGISTERS, _REGISTERS // (32 * self._warps)))

    def __getitem__(self, grid: Any) -> Callable[..., None]:  # type: ignore[override]
        self._is_used = True
        return lambda *args, **options: self._refuse() if options else self._launch((grid[0], grid[1], grid[2]), args)
