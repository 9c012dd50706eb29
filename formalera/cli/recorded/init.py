"""`formalera init`: runs the tests with no GPU and no proofs, and drafts a targets file from their calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from formalera.cli.complaints import complain
from formalera.cli.recorded.drafts import draft
from formalera.frontends.recording import NeedsGpu, Recorder
from formalera.frontends.recording.calls import CallWatch
from formalera.runtime import files
from formalera.runtime.errors import UsageError

_IMPORTED_EARLY = "ignore:Module already imported so cannot be rewritten"  # pytest says so of Formalera itself.
_RAN = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class _Watching:
    """A plugin of pytest's. A project's settings may ask for proofs, or for workers that this could not watch."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.watch, self._files = recorder, CallWatch(recorder.marks), set[str]()

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        early_config.known_args_namespace.formalera = False

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.option.formalera, config.option.numprocesses = False, 0
        return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._files.update(str(item.path) for item in session.items)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """No comparison of a kernel's result is made, so such a test has not passed."""
        before = len(self.watch.launching) + self.watch.left_out.total()
        yield from self.pytest_runtest_setup(item)
        if len(self.watch.launching) + self.watch.left_out.total() > before:
            pytest.skip("its calls were recorded")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        try:
            with self.watch.watching(self._files, getattr(getattr(item, "function", None), "__code__", None)):
                yield
        except NeedsGpu:
            pytest.skip("its calls were recorded until it needed a GPU")

    pytest_runtest_teardown = pytest_runtest_setup


def run(words: Sequence[str], output: Path, device: str) -> str:
    """Returns what to tell the user."""
    plugin, folder = _Watching(recorder := Recorder(device)), output.absolute().parent
    sys.path.insert(0, os.getcwd())  # As `python -m pytest` does.
    with recorder.installed():
        status = pytest.main(["-q", "-W", _IMPORTED_EARLY, *words], plugins=[plugin])
    if status not in _RAN:
        raise UsageError(f"pytest ended with status {int(status)}, so {output} is not written")
    text, count = draft(plugin.watch.launching, Path(os.path.realpath(folder)), plugin.watch.left_out)
    for reason, number in plugin.watch.left_out.most_common():
        complain("warning", f"{number} left out: {reason}")
    if not count:
        raise UsageError(
            f"the tests call no function that launches a kernel and can be named, so {output} is not written"
        )
    files.create(folder / output.name, text)
    return f"wrote {output}, with {count} target{'s' * (count > 1)}"
