import pytest
from rollouts import UNCONFINED

import formalera


@pytest.fixture(scope="session")
def gate():
    with formalera.Gate(workers=1, unconfined=UNCONFINED) as opened:
        yield opened
