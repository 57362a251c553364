import pytest

from tests.isolation import isolation_by
from tests.processes import Sites, eventually


@pytest.fixture(scope="session")
def lenders(tmp_path_factory):
    """`a` offers nothing. `b` lets it run its own Python in the sandbox."""
    isolation_by("bubblewrap")
    with Sites(tmp_path_factory.mktemp("lenders")) as sites:
        a, b = sites.org("a", apps={}), sites.org("b", "--sandbox", apps={})
        b.lidc("apps", "add", "python", "--yes")
        sites.connect(a, b)
        b.lidc("allow", "a", "--apps", "python")
        eventually(lambda: a.json("apps"))
        yield a, b
