import pytest

from tests.soak.overlay import make_templates


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    return make_templates(tmp_path_factory.mktemp("soak") / "templates")
