import pytest

from lidc_agent.apps.catalog import shipped
from tests.processes import SHELL_APP, Sites, eventually
from tests.web.api import Api


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Two running orgs: `a` is asked over HTTP, and `b` offers sh and compress."""
    [compress] = [path for path in shipped() if path.stem == "compress"]
    with Sites(tmp_path_factory.mktemp("served")) as sites:
        a = sites.org("a", apps={})
        b = sites.org("b", apps={"sh.toml": SHELL_APP, "compress.toml": compress.read_text()})
        sites.connect(a, b)
        eventually(lambda: a.sees(b) == "alive")
        yield a, b


@pytest.fixture(scope="session")
def admin(served):
    return Api.of(served[0], "--admin")


@pytest.fixture(scope="session")
def ada(served):
    return Api.of(served[0], "--user", "ada")


@pytest.fixture(scope="session")
def bob(served):
    return Api.of(served[0], "--user", "bob@a")
