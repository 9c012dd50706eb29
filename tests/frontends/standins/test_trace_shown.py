"""Text made from a size: showing it relies on nothing, and any other use relies on the size's value."""

import textwrap

import pytest
from hosting import signature

from formalera.frontends import load_module, trace

MODULE = """
import dataclasses, functools, io, logging, sys, warnings
import torch

log, SEEN, TEMPLATE = logging.getLogger("shown"), [], "%d rows"
log.setLevel(logging.INFO)

@dataclasses.dataclass
class Shape:
    rows: int

class Named:
    def __init__(self, n):
        self.n, self.log = n, log
    def __repr__(self):
        return f"Named({self.n})"
    def say(self, text):
        self.log.info(text)

class Odd(Exception):
    def __init__(self, text):
        self.size = len(text)

def say(*parts, end=""):
    print("note:", *parts, end)

def check(condition, message):
    if not condition:
        raise ValueError(message)

def describe(x):
    return f"{x.dtype}{list(x.shape)}"

@functools.cache
def measure(text):
    return len(text)

def run(x):
    n = x.shape[0]
"""
SHOWN = [
    "print(x.shape, n, x.stride(), [n / 2], {'n': n})",
    "print(*x.shape, sep=', ', file=sys.stderr)",
    "print(f'{n} rows, {n / 3:.2f}, {x.shape!r:>20}')",
    "print('rows: ' + str(n) + repr(x.shape), format(n, ','))",
    "print('%d %s %.1f' % (n, x.shape, n / 2), TEMPLATE % n, '%s' % (n,))",
    "print('{} {m}'.format(n, m=x.shape).upper())",
    "print('x'.join(str(d) for d in x.shape), 'x'.join(map(str, x.shape)), [f'{d}' for d in x.shape])",
    "log.info('%d rows of %s', n, x.shape)",
    "(logging.getLogger('shown')\n    .warning(f'{n}'))",
    "warnings.warn(f'{n} rows')",
    "sys.stdout.write(f'{n}')",
    "text = f'{n}'\ntext += f' of {x.shape}'\nprint(text if x.is_cuda else '')",
    "say(f'{n}', end=str(n))",
    "check(n > 0, f'{x.shape} is empty')",
    "torch._assert(n > 0, f'{n}')",
    "print(describe(x), Shape(n), Named(n))",
    "named = Named(1)\nnamed.say(f'{n}')",
    "with torch.cuda.nvtx.range(f'copy {n}'):\n    pass",
    "try:\n    raise ValueError(f'{n}')\nexcept ValueError as error:\n    print(error)",
    "str(n)",
]
USED = [
    "{'7': 1}.get(str(n))",
    "x = x[:int(str(n))]",
    "x = x[:len(f'{n}')]",
    "x = x[:len('%d' % n)]",
    "text = f'{n}'\nprint(text)\nx = x[:len(text)]",
    "text = f'{n}'\nx = x[:(lambda: len(text))()]",
    "assert str(x.shape) != '', 'never'",
    "print(measure(f'{n}'))",
    "x = x[:len(describe(x))]",
    "x = x[:len(repr(Named(n)))]",
    "print([0, 1, 2, 3, 4, 5][n])",
    "print(n, file=(kept := io.StringIO()))\nx = x[:len(kept.getvalue())]",
    "print = [].append\nprint(f'{n}')",
    "show = print\ntext = f'{n}'\nshow = [].append\nshow(text)",
    "kept = []\nalias = kept\nalias += [f'{n}']\nx = x[:len(kept[0])]",
    "kept = []\nprint(*map(kept.append, map(str, x.shape)))",
    "try:\n    check(False, f'{n}')\nexcept ValueError as error:\n    x = x[:len(str(error))]",
    "try:\n    raise Odd(f'{n}')\nexcept Odd:\n    pass",
    "print(f'{1:{9 - n}}')",
    "print('{:{}}'.format('a', 9 - n))",
    "print(format('a', str(9 - n)))",
    "print(f'{n:c}')",
    "print(float(f'1{9 - n}'))",
    "print(f'%({n})s' % __import__('collections').defaultdict(int))",
    "text = f'{n}'\ndef fail():\n    raise ValueError(text)",
    "print(1 if f'{n}' == '3' else 2)",
]


def regions_of(body, tmp_path):
    (file := tmp_path / "host.py").write_text(MODULE + textwrap.indent(f"{body}\nreturn x\n", "    "))
    plans = trace(load_module(file).run, signature(most=4)).plans
    assert not any(plan.halt for plan in plans)
    return len({plan.example["T"] for plan in plans})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", SHOWN)
def test_showing_a_size_relies_on_nothing(body, tmp_path):
    assert regions_of(body, tmp_path) == 1


@pytest.mark.parametrize("body", USED)
def test_text_that_is_used_holds_for_one_size(body, tmp_path):
    assert regions_of(body, tmp_path) == 4


def test_what_is_shown_is_the_size_that_was_traced(tmp_path, capsys):
    regions_of("print(x.shape, f'{n:03}', '%.1f' % n)", tmp_path)
    assert set(capsys.readouterr().out.splitlines()) == {"torch.Size([1]) 001 1.0"}


@pytest.mark.parametrize("check", ["assert n < 3, f'{n} rows'", "if n > 2:\n        raise ValueError('%d rows' % n)"])
def test_a_message_does_not_split_the_sizes_that_raise(check, tmp_path):
    (file := tmp_path / "host.py").write_text(f"{MODULE}    {check}\n")
    fine, broken = trace(load_module(file).run, signature()).plans
    assert fine.halt is None and broken.halt.message.endswith("Error: 3 rows")
