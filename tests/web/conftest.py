import pytest

from tests.processes import two_partners
from tests.web.api import Api


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Two running orgs: `a` is asked over HTTP, and `b` offers sh and compress."""
    yield from two_partners(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def admin(served):
    return Api.of(served[0], "--admin")


@pytest.fixture(scope="session")
def ada(served):
    return Api.of(served[0], "--user", "ada")


@pytest.fixture(scope="session")
def bob(served):
    return Api.of(served[0], "--user", "bob@a")
