import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import formalera
from formalera.gate.client.dispatch import host_gaps

sys.modules["fla"] = None  # Where it is installed, transformers runs its kernels in place of the torch code.

# A bug in the engine should fail a test, not turn into UNKNOWN.
os.environ["FORMALERA_DEBUG"] = "1"
# As in the command's own workers. At the default rate, the collector walks torch's objects again and again.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each trace searches the heap for interpreted kernels. What other files have imported or cached is set aside."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report whatever is not collected.


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    """Not even a fixture that outlives a test touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def gate():
    """One for all, since it takes seconds to start."""
    with formalera.Gate(workers=1, timeout=300, unconfined=bool(host_gaps())) as opened:
        yield opened


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Each test has its own `.formalera/` and cache, so none sees another's findings or verdicts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}-cache")
