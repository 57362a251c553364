import pytest

from tests.processes import two_partners
from tests.requirements import need_program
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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    # Only loopback can be reached, whatever Chromium itself would like to fetch.
    only = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    chromium = need_program("chromium")  # First, since Playwright's driver needs libraries that come with it.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[only, "--no-proxy-server"])


@pytest.fixture
def page(browser, tmp_path):
    faults = []
    with browser.new_context(viewport={"width": 1360, "height": 820}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        # A refusal shows in the console too, and tests ask for some.
        page.on("console", lambda line: line.text.startswith("Failed to load") or faults.append(line.text))
        yield page
        page.screenshot(path=tmp_path / "last.png")
    assert faults == []
