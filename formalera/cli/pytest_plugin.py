"""`pytest --formalera`: proves the comparisons that the tests make, and analyses their launches.

pytest loads this file on every run, so it imports nothing else until it sees the flag.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import pytest

if TYPE_CHECKING:
    from formalera.engine.ir.verdict import Verdict
    from formalera.frontends.recording import Recorded
    from formalera.reports.results import Report

_NAME = "formalera-recording"
# These count tests, or run them again. The terminal gets a section of its own.
_NOT_TOLD = ("session", "terminalreporter", "lfplugin", "stepwiseplugin")


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("formalera").addoption
    option("--formalera", action="store_true", help="prove the tests' comparisons and launches, with no GPU")
    option("--formalera-reals", action="store_true", help="prove comparisons over the reals only")
    option("--formalera-device", default="h100", metavar="NAME", help="what device queries answer (default: h100)")
    option("--formalera-timeout", type=float, default=60, metavar="SECONDS", help="for each proof (default: 60)")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may already ask whether there is a GPU."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    if options.formalera and not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Recording(config, options), _NAME)


class _Recording:
    def __init__(self, config: pytest.Config, options: Any) -> None:
        from formalera.cli.recorded.proofs import Proofs
        from formalera.frontends.recording import NeedsGpu, Recorder
        from formalera.targets.options import Options

        device, timeout = options.formalera_device, options.formalera_timeout
        self._needs_gpu, self._recorder, self._installed = NeedsGpu, Recorder(device), ExitStack()
        self._proofs = Proofs(self._recorder, Options(device=device, timeout=timeout, reals=options.formalera_reals))
        self._outcomes: list[str] = []  # Of the running test's phases.
        self._launches: dict[str, tuple[str, Verdict, float]] = {}  # Each distinct one: name, verdict, seconds.
        self._report: Report | None = None
        try:
            self._installed.enter_context(self._recorder.installed())
        except ValueError as error:
            raise pytest.UsageError(f"--formalera-device: {error}") from None
        config.add_cleanup(self._installed.close)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """A test whose comparisons are not all proved has not passed."""
        yield from self.pytest_runtest_setup(item)
        if self._proofs.uses_kernels and (standing := self._proofs.standing()) and standing.result != "proved":
            pytest.skip(f"not proved: {standing.reason}")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except self._needs_gpu as stop:
            pytest.skip(f"needs a GPU from {stop.location} on: {stop}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._outcomes.append(report.outcome)
        if report.when == "teardown":
            self._proofs.finish(item.nodeid, self._outcomes)
            self._outcomes = []
        return report

    def pytest_collection_finish(self) -> None:
        self._proofs.finish("collection", ["skipped"])

    pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under xdist, each worker records and judges its own launches."""
        from formalera.cli.recorded.proofs import Standing
        from formalera.engine.ir import serial

        sent = getattr(node, "workeroutput", {}).get(_NAME)
        launches, tests = serial.loads(sent, tuple) if sent else ({}, {})  # pytest itself fails on a crash.
        self._launches |= launches
        self._proofs.standings |= {test: Standing(*fields) for test, fields in tests.items()}

    @pytest.hookimpl(tryfirst=True)  # Before the JUnit file is written.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        from time import perf_counter

        from formalera.engine.ir import serial
        from formalera.runtime.cache import verdict_key

        self._installed.close()
        config = session.config
        for launch in self._recorder.launches if session.exitstatus != pytest.ExitCode.INTERRUPTED else ():
            start, name = perf_counter(), launch.name.partition(" #")[0]  # Each worker numbers namesakes its own way.
            verdict = _judged(launch, config.option.formalera_timeout)
            key = name + (verdict_key(launch.trace, launch.signature, None) or ascii(launch))
            self._launches.setdefault(key, (name, verdict, perf_counter() - start))
        if hasattr(config, "workeroutput"):
            tests = {test: tuple(standing) for test, standing in self._proofs.standings.items()}
            config.workeroutput[_NAME] = serial.dumps((self._launches, tests))
        else:
            self._conclude(session)

    def _conclude(self, session: pytest.Session) -> None:
        from formalera.reports.results import Report, result_of

        judged, copies = [], Counter[str]()
        for name, verdict, seconds in self._launches.values():
            copies[name] += 1
            unique = f"{name} #{copies[name]}" if copies[name] > 1 else name
            judged.append(result_of(str(session.path), unique, None, verdict, seconds))
        self._report = Report(results=tuple(judged))
        plugins = session.config.pluginmanager
        tell = plugins.subset_hook_caller(
            "pytest_runtest_logreport", [*filter(None, map(plugins.get_plugin, _NOT_TOLD))]
        )
        for report in _test_reports(self._report):
            tell(report=report)
        if self._report.findings and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        from formalera.cli.recorded import summary
        from formalera.reports.terminal import printable

        if self._report is None:
            return
        terminalreporter.section("formalera", red=bool(self._report.findings))
        verbose = terminalreporter.verbosity > 0
        tests = summary.of_tests(self._proofs.standings, reals=self._proofs.options.reals, verbose=verbose)
        for line in (*tests, *summary.of_launches(self._report, verbose=verbose)):
            terminalreporter.line(printable(line))


def _test_reports(report: Report) -> Iterator[pytest.TestReport]:
    """For the JUnit file and its like: a finding is a failed test, and an undecided launch is a skipped one."""
    from formalera.reports.findings import record_of
    from formalera.reports.terminal import explanation, printable

    def phases(name: str, outcome: Literal["failed", "skipped"], why: Any) -> Iterator[pytest.TestReport]:
        node, place = f"formalera::{name}", ("formalera", None, name)
        yield pytest.TestReport(node, place, {}, "passed", None, "setup")
        yield pytest.TestReport(node, place, {}, outcome, why, "call")
        yield pytest.TestReport(node, place, {}, "passed", None, "teardown")

    for result in report.results:
        for number, finding in enumerate(result.findings, 1):
            text = "\n".join(line.plain for line in explanation("formalera:", record_of(result, finding._fault)))
            yield from phases(f"{result.kernel}[{finding.kind}-{number}]", "failed", text)
        if result.result == "UNKNOWN":
            yield from phases(result.kernel, "skipped", ("formalera", 0, printable(f"UNKNOWN: {result.reason}")))


def _judged(launch: Recorded, timeout: float) -> Verdict:
    import os

    from formalera.domains.core.budget import OutOfTime, deadline
    from formalera.engine.ir.errors import Unsupported
    from formalera.engine.ir.verdict import Verdict
    from formalera.engine.judge import judge
    from formalera.frontends import BUILDS
    from formalera.runtime.errors import DEBUG, internal

    try:
        with deadline(timeout):
            return judge(launch.trace, launch.signature, None, BUILDS)
    except OutOfTime:
        return Verdict("UNKNOWN", reason=f"timed out after {timeout:g} s; raise --formalera-timeout")
    except Unsupported as error:
        return Verdict("UNKNOWN", reason=error.reason, location=error.location)
    except Exception as error:
        if os.environ.get(DEBUG):
            raise
        return Verdict("UNKNOWN", reason=internal(error))
