import pytest

import formalera


@pytest.fixture(scope="session")
def gate():
    with formalera.Gate(workers=1) as opened:
        yield opened
