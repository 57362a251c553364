"""The dashboard in headless Chromium, served by real agents. Screenshots are left in each test's folder."""

import math
import re
from itertools import combinations
from statistics import correlation

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.processes import SHELL_APP
from tests.requirements import need_program
from tests.web import crowded
from tests.web.api import Api

pytestmark = pytest.mark.xdist_group("web")
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture(scope="module")
def browser():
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


def link(site):
    return site.lidc("dashboard", "--no-browser").stdout.strip()


def open_as(page, api, view):
    page.add_init_script(f"sessionStorage.setItem('token', '{api.token}')")
    page.goto(f"{api.url}/#{view}")


def test_an_admin_sees_a_job_become_stuck_and_its_owner_learns_why_and_cancels_it(served, page, admin):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(link(served[0]))
    stuck = page.locator("[data-tile=Stuck] strong")
    expect(page.locator("[data-tile='Clusters up'] strong")).to_have_text("2 of 2")
    expect(stuck).to_have_text("0")
    page.click("[data-cluster='b/main'] .body")
    expect(page.locator(".card", has=page.locator("h2", has_text="b/main"))).to_contain_text(
        re.compile("of 4 free.*compress")
    )
    job = admin.shell("true", require=f'TARGET.Region == "{MARKUP}"')
    expect(stuck).to_have_text("1")
    expect(page.locator(".alerts")).to_contain_text("No cluster meets the job's")
    page.click("nav >> text=Jobs")
    page.click(f"text={job}")
    expect(page.locator(".verdicts")).to_contain_text(MARKUP)
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("text=Cancel job")
    expect(page.locator(".detail .badge")).to_have_text("Cancelled")
    assert (page.locator("main img").count(), "lidc_" in page.url) == (0, False)
    assert all(url.startswith(admin.url) for url in asked)


def test_a_user_sees_only_their_own_jobs_whose_logs_and_files_stay_text(served, page, ada):
    eve, theirs = Api.of(served[0], "--user", "eve"), ada.shell("true")
    job = eve.wait(eve.shell(f"printf '{MARKUP}\\033[2J\\342\\200\\256end' | tee '{MARKUP}.out'"))["id"]
    open_as(page, eve, f"jobs/{job}")
    expect(page.locator(".log")).to_have_text(f"{MARKUP}\\u001b[2J\\u202eend")
    expect(page.locator(".history")).to_contain_text("completed on b/main")
    expect(page.locator("tbody .id")).to_have_text([job])
    with page.expect_download() as saving:
        page.get_by_role("button", name=f"{MARKUP}.out").click()
    assert saving.value.path().read_text().startswith(MARKUP)
    assert page.locator("main img").count() == 0
    page.fill("input", theirs)
    expect(page.locator(".detail")).to_contain_text("eve@a has no job")
    page.click("nav >> text=Usage")
    expect(page.locator("h2")).to_have_text(["Received"])
    expect(page.locator("tbody td:last-child")).to_have_text(["1"])
    page.click("nav >> text=Overview")
    expect(page.locator("[data-tile=Completed] strong")).to_have_text("1")


def test_a_link_works_once_and_the_page_signs_out_when_its_token_is_withdrawn(served, page):
    page.goto(address := link(served[0]))
    expect(page.locator("#pulse")).to_have_text("Live")
    (second := page.context.new_page()).goto(address)
    expect(second.locator("h2")).to_have_text("You are not signed in")
    page.reload()
    expect(page.locator("#pulse")).to_have_text("Live")
    served[0].lidc("token", "rm", served[0].json("token", "ls")[-1]["id"])
    expect(page.locator("h2")).to_have_text(["You are not signed in"])


def test_another_sites_page_can_neither_drive_nor_frame_it(served, page, ada):
    open_as(page, ada, "jobs")
    expect(page.locator("#pulse")).to_have_text("Live")
    other, before = page.context.new_page(), ada.get("/v1/jobs").json["counts"]
    elsewhere = served[1].json("info")["http"] + "/elsewhere"
    other.route(
        elsewhere,
        lambda route: route.fulfill(content_type="text/html", body=f'<iframe src="{ada.url}/"></iframe>'),
    )
    other.goto(elsewhere)
    outcomes = other.evaluate(
        """([url, token]) => Promise.all([{mode: "no-cors", credentials: "include"}, {headers: {Authorization: token}}]
        .map((how) => fetch(url, {method: "POST", ...how}).then((answer) => answer.ok, () => false)))""",
        [f"{ada.url}/ndn/k8s/compute/app=sh&script=true", f"Bearer {ada.token}"],
    )
    assert (outcomes, other.frames[1].locator("#view").count()) == ([False, False], 0)
    assert sum(ada.get("/v1/jobs").json["counts"].values()) == sum(before.values())
    assert other.goto(ada.url.replace("127.0.0.1", "rebound.test")).status == 403


def test_200_clusters_and_10000_jobs_stay_readable(sites, page, tmp_path):
    site = sites.org("zurich", apps={"sh.toml": SHELL_APP})
    site.lidc("run", "sh", "script=true")
    site.stop()
    crowded.fill(site, tmp_path / "keys")
    page.goto(link(site.start()))
    expect(page.locator(".node")).to_have_count(crowded.CLUSTERS)
    page.screenshot(path=tmp_path / "overview.png")
    boxes = page.locator(".node").evaluate_all(
        "(all) => all.map((one) => [one.dataset.cluster, one.querySelector('.body').getBoundingClientRect()])"
    )
    spots = {name: (box["x"], box["y"]) for name, box in boxes if name != "zurich/main"}
    pairs = [(math.dist(spots[a], spots[b]), crowded.rtt_ms(a, b)) for a, b in combinations(spots, 2)]
    assert min(pairs)[0] >= boxes[0][1]["width"] >= 8
    assert correlation(*zip(*pairs, strict=True)) > 0.9
    assert all(0 < x < 1360 and 0 < y < 820 for x, y in spots.values())
    # The agent itself can measure nobody, and is a group by itself once it has said so.
    assert page.locator("circle.group:not(.loose)").count() - len(crowded.CITIES) in (0, 1)
    page.fill("input", "sydney")
    expect(page.locator(".node:not(.faded)")).to_have_count(sum(name.startswith("sydney") for name in spots))

    page.click("nav >> text=Clusters")
    expect(page.locator("tbody tr")).to_have_count(crowded.CLUSTERS)
    page.click("nav >> text=Jobs")
    expect(page.locator(".foot")).to_contain_text("1 to 50 of 10,000")
    page.screenshot(path=tmp_path / "jobs.png")
    page.click(".choices >> text=Failed")
    expect(page.locator(".foot")).to_contain_text("1 to 50 of 99")
    page.click("text=Older")
    expect(page.locator("tbody .badge")).to_have_text(["Failed"] * 49)
    page.click("nav >> text=Usage")
    expect(page.locator(".chart")).to_have_count(2)
    expect(page.locator("tbody tr")).to_have_count(2 * len(crowded.CITIES))
