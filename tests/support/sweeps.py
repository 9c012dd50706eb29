"""A sweep is one test over many inputs. A plain run takes a fixed slice of them, and `pytest --sweep` takes all.

    @pytest.mark.sweep(one_in=4)                       a quarter of the inputs, chosen by their ids
    @pytest.mark.sweep(keep=lambda name: name in FEW)  those that the function picks; it may name any parameters

With both, the slice has both. It is never empty, so each test runs on some input.
"""

import inspect
import zlib
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run each sweep on all of its inputs, and not on a slice")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep(one_in, keep): without --sweep, only a slice of its inputs is run")


def slice_of(items, one_in=None, keep=None):
    chosen = sorted(items, key=lambda item: zlib.crc32(item.name.encode()))[::one_in] if one_in else []
    if keep:
        names = inspect.signature(keep).parameters
        chosen += [item for item in items if keep(*(item.callspec.params[name] for name in names))]
    if not chosen:
        raise pytest.UsageError(f"the slice of {items[0].originalname} is empty")
    return chosen


def pytest_collection_modifyitems(config, items):
    if config.option.sweep or config.option.keyword or any("[" in word for word in config.args):  # Named ones run.
        return
    sweeps = defaultdict(list)
    for item in (item for item in items if item.get_closest_marker("sweep")):
        sweeps[item.parent, item.originalname].append(item)
    left_out = set()
    for sweep in sweeps.values():
        left_out |= {*sweep} - {*slice_of(sweep, **sweep[0].get_closest_marker("sweep").kwargs)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
