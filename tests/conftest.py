import os

import pytest
from hypothesis import HealthCheck, settings

# A bug in the engine should fail a test, not turn into UNKNOWN.
os.environ["FORMALERA_DEBUG"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Each test has its own `.formalera/`, so none sees another's findings or cached verdicts."""
    monkeypatch.chdir(tmp_path)
