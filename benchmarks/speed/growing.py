"""Programs that come in any length: each function gives the source of `run` and its `reference`."""

import textwrap
from collections.abc import Callable
from itertools import islice, product
from typing import NamedTuple

_ROWS = """
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * 256 + tl.arange(0, 256)
"""
_FLAT = """
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
"""
_TILE = """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    inside = (rows < M) & (cols < N)
    tl.store(Y + rows * N + cols, 2 * tl.load(X + rows * N + cols, mask=inside), mask=inside)
"""
_REFERENCE_STEP = "x = (x * 0.5 - 1).abs()\n"
_ON_ROWS = "kernel[(M, triton.cdiv(N, 256))](x, y, M, N)"
_ON_TILES = "[lambda c: (triton.cdiv(M, c['ROWS']), triton.cdiv(N, c['COLS']))](x, y, M, N)"


def _kernel(body: str, name: str = "kernel", more: str = "") -> str:
    return f"@triton.jit\ndef {name}(X, Y, M, N{more}):{body}\n"


def _module(kernels: str, launches: str, reference: str) -> str:
    run = textwrap.indent(f"M, N = x.shape\ny = torch.empty_like(x)\n{launches}\nreturn y", "    ")
    imports = "import torch\nimport triton\nimport triton.language as tl\n"
    return f"{imports}\n{kernels}\ndef run(x):\n{run}\n\ndef reference(x):\n{textwrap.indent(reference, '    ')}\n"


def loads(n: int) -> str:
    body = f"""{_ROWS}
    total = tl.zeros([256], tl.float32)
    for k in tl.static_range({n}):
        total = total * 0.5 + tl.load(X + row * N + cols + k, mask=cols + k < N, other=0.0)
    tl.store(Y + row * N + cols, total, mask=cols < N)
"""
    return _module(_kernel(body), _ON_ROWS, "raise NotImplementedError")


def stores(n: int) -> str:
    body = f"""
    for k in tl.static_range({n}):
        at = (tl.program_id(0).to(tl.int64) * {n} + k) * 256 + tl.arange(0, 256)
        tl.store(Y + at, 2 * tl.load(X + at, mask=at < M * N), mask=at < M * N)
"""
    return _module(_kernel(body), f"kernel[(triton.cdiv(M * N, {256 * n}),)](x, y, M, N)", "return 2 * x")


def _steps(n: int, between: str) -> str:
    body = f"""{_ROWS}
    x = tl.load(X + row * N + cols, mask=cols < N)
    tl.store(Y + row * N + cols, tl.abs(x * 0.5 - 1), mask=cols < N)
"""
    launches = f"{_ON_ROWS}\nfor _ in range({n - 1}):\n    {between}\n    {_ON_ROWS}"
    return _module(_kernel(body), launches, _REFERENCE_STEP * n + "return x")


def launches_in_place(n: int) -> str:
    return _steps(n, "x = y")


def chained_launches(n: int) -> str:
    return _steps(n, "x, y = y, torch.empty_like(y)")


def statements(n: int) -> str:
    chain = "    x = tl.abs(x * 0.5 - 1)\n" * n
    body = f"""{_ROWS}
    x = tl.load(X + row * N + cols, mask=cols < N)
{chain}
    tl.store(Y + row * N + cols, x, mask=cols < N)
"""
    return _module(_kernel(body), _ON_ROWS, _REFERENCE_STEP * n + "return x")


def _tuned(n: int, name: str) -> str:
    tiles = islice(product((2, 4, 8, 16, 32), (16, 32, 64, 128)), n)
    configs = ", ".join(f"triton.Config(dict(ROWS={rows}, COLS={cols}))" for rows, cols in tiles)
    kernel = _kernel(_TILE, name, ", ROWS: tl.constexpr, COLS: tl.constexpr")
    return f"@triton.autotune([{configs}], key=['N'])\n{kernel}"


def configs(n: int) -> str:
    return _module(_tuned(n, "kernel"), f"kernel{_ON_TILES}", "return 2 * x")


def configs_of_two_launches(n: int) -> str:
    launches = f"first{_ON_TILES}\nx, y = y, torch.empty_like(y)\nsecond{_ON_TILES}"
    return _module(_tuned(n, "first") + _tuned(n, "second"), launches, "return 4 * x")


class Family(NamedTuple):
    what: str  # There are n of these.
    source: Callable[[int], str]
    base: int  # The smaller n.
    has_reference: bool = True


FAMILIES = (
    Family("loads", loads, 20, has_reference=False),
    Family("stores", stores, 6),
    Family("launches in place", launches_in_place, 6),
    Family("chained launches", chained_launches, 6),
    Family("statements", statements, 30),
    Family("configs", configs, 2),
    Family("configs of each of two launches", configs_of_two_launches, 2),
)
