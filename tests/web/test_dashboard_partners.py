"""The dashboard and the command line give the same answers about partners that answer differently."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.processes import eventually
from tests.web.api import Api
from tests.web.browser import PHONE, fact, link, open_as, photograph, visit
from tests.web.partners import closed_hours, partners

pytestmark = pytest.mark.xdist_group("dashboard")

BADGES = {
    "idle": "Has room",
    "busy": "In use",
    "full": "Full",
    "quota": "Quota used up",
    "closed": "Closed to us",
    "down": "Down",
    "left": "Left",
}


def at(org):
    return f'TARGET.Org == "{org}"'


def clusters_agree(page, home, **standings):
    """Return the apps that may be run, by org."""
    expected = {f"{org}/main": standing for org, standing in standings.items()}
    eventually(lambda: {peer["cluster"]: peer["standing"] for peer in home.json("peers")} == expected)
    visit(page, "clusters")
    lines, allowed = home.lidc("peers").stdout.splitlines(), {}
    for peer in home.json("peers"):
        row = page.locator(f"tr[data-cluster='{peer['cluster']}']")
        expect(row.locator(".badge")).to_have_text(BADGES[peer["standing"]])
        expect(row.locator(".sharing")).to_have_text(peer["sharing"])
        assert any(line.startswith(peer["cluster"]) and peer["sharing"] in line for line in lines)
        names = [offer["name"] for offer in peer["offers"] if offer["may_run"]]
        expect(row.locator(".chip.yes")).to_contain_text(names)
        expect(row.locator(".chip.no")).to_have_count(len(peer["offers"]) - len(names))
        allowed[peer["cluster"].split("/")[0]] = names
    return allowed


def held_up(page, job):
    """What "Needs attention" says of a job: its badge, and the clusters of each cause."""
    return page.evaluate(
        """(job) => {
            const item = document.querySelector(`.alerts li:has(a[href$='${job}'])`);
            const causes = [...item?.querySelectorAll(".cause") ?? []];
            const where = (one) => one.querySelector(".where")?.textContent;
            const clusters = Object.fromEntries(causes.map((one) => [one.dataset.cause, where(one)]));
            return [item?.querySelector(".badge").textContent, clusters];
        }""",
        job,
    )


def comes_to_say(page, job, badge, /, **causes):
    try:
        eventually(lambda: held_up(page, job) == [badge, causes], 30)
    finally:
        assert held_up(page, job) == [badge, causes]


def test_partners_rooms_apps_and_causes_are_those_of_the_command_line(page, tmp_path):
    night = f'[[accept.require]]\nhours = ["{closed_hours()}"]\nmessage = "write to it@night/main2"'
    with partners(
        tmp_path, lab='apps = ["sh"]', shut=None, quota="quota = { jobs = 1 }", night=night
    ) as sites:
        home = sites["home"]
        api, stranger = Api.of(home), Api.of(home, "--user", "eve")
        open_as(page, api, "clusters")
        allowed = clusters_agree(page, home, lab="idle", shut="closed", quota="idle", night="idle")
        assert allowed == {"lab": ["sh"], "shut": [], "quota": ["align", "sh"], "night": []}
        assert home.lidc("apps").stdout.count("(would refuse it)") == 3
        expect(page.locator("[data-cluster='shut/main'] .sharing")).to_contain_text("it takes none")

        api.submit("app=sh&mem=8&script=sleep%20600", {"require": at("lab")})
        _, over_quota = (api.shell("sleep 600", require=at("quota")) for _ in range(2))
        late = api.shell("true", require=at("night"))
        impossible = api.shell("true", require='TARGET.Cluster == "lab/main2"')
        theirs = stranger.shell("true", require="false")
        clusters_agree(page, home, lab="full", shut="closed", quota="quota", night="idle")

        visit(page, "overview")
        others = {"accept": "shut/main"}
        comes_to_say(page, over_quota, "Waiting", quota="quota/main", job="lab/main, night/main", **others)
        comes_to_say(page, late, "Waiting", hours="night/main", job="lab/main, quota/main", **others)
        comes_to_say(page, impossible, "Stuck", job="lab/main, night/main, quota/main", **others)
        expect(page.locator("[data-tile=Stuck] strong")).to_have_text("1")
        assert theirs not in page.content()

        for job in (impossible, late, over_quota):
            visit(page, f"jobs/{job}")
            expect(page.locator(".detail h2")).to_have_text(job)
            expect(fact(page, "Asks for")).to_contain_text("1 CPU")
            for verdict in home.json("why", job)["clusters"]:
                told = page.locator(".verdicts li", has=page.locator("b", has_text=verdict["cluster"]))
                texts = [verdict[key] for key in ("reason", "clause", "message", "change")]
                for text in filter(
                    None, [*texts, *([] if verdict["message"] else verdict["values"].values())]
                ):
                    expect(told).to_contain_text(text)
        home.lidc("cancel", "--state", "Pending,Running", "--yes")


@pytest.mark.long
def test_a_partner_that_dies_or_leaves_and_an_agent_that_hangs_are_shown_as_such(page, tmp_path):
    with partners(tmp_path, lab="", dead="", gone="") as sites:
        home = sites["home"]
        open_as(page, api := Api.of(home), "clusters")
        clusters_agree(page, home, lab="idle", dead="idle", gone="idle")
        page.locator("[data-cluster='dead/main'] b").select_text()
        sites["dead"].stop(kill=True)
        sites["gone"].lidc("leave", "--yes")
        allowed = clusters_agree(page, home, lab="idle", dead="down", gone="left")
        assert allowed == {"lab": ["align", "sh"], "dead": [], "gone": []}
        expect(page.locator("[data-cluster='gone/main'] .sharing")).to_have_text("none (it has left)")

        impossible, hopeful = (api.shell("true", require=at(org)) for org in ("nobody", "dead"))
        visit(page, "overview")
        comes_to_say(page, impossible, "Stuck", job="dead/main, lab/main")
        comes_to_say(page, hopeful, "Stuck", down="dead/main", job="lab/main")
        assert {verdict["side"] for verdict in home.json("why", impossible)["clusters"]} == {"job"}

        page.set_viewport_size(PHONE)
        page.locator(".legend").scroll_into_view_if_needed()
        os.kill(home.process.pid, signal.SIGSTOP)
        try:
            # Sooner than a load could time out, so it is the feed that tells.
            expect(page.locator("#pulse")).to_contain_text("The agent is not answering.", timeout=15_000)
            expect(page.locator("#pulse")).to_be_in_viewport()
        finally:
            os.kill(home.process.pid, signal.SIGCONT)
        expect(page.locator("#pulse")).to_have_text("Live")


@pytest.mark.long
def test_a_failed_batch_that_is_run_again_is_shown_completed(page, tmp_path):
    with partners(tmp_path, lab="") as sites:
        api = Api.of(sites["home"])
        body = {"samples": {"x": {"script": "sleep 4"}, "y": {"script": "true"}}}
        submit = "/v1/batches/ndn/k8s/compute/app=sh&time="
        batch = api.ask("POST", f"{submit}1s", body).json["batch"]["id"]
        open_as(page, api, f"jobs/{batch}")
        expect(page.locator(".summary .badge")).to_have_text("Failed")
        assert api.ask("POST", f"{submit}1m", body).json["batch"]["id"] == batch
        expect(page.locator(".summary .badge")).to_have_text("Completed")
        expect(fact(page, "Samples")).to_have_text(sites["home"].json("status", batch)["reason"])


@pytest.mark.long
def test_every_view_of_three_clusters_fits_a_phone_and_a_laptop(page, tmp_path):
    with partners(tmp_path, **{"lab-b": 'apps = ["sh"]', "uni-c": "quota = { jobs = 1 }"}) as sites:
        api = Api.of(sites["home"], "--admin")
        rows = {f"liver_{n}_S{n}_L001": {"script": f"echo aligning; test {n} != 3"} for n in range(1, 7)}
        batch = api.ask("POST", "/v1/batches/ndn/k8s/compute/app=sh", {"samples": rows}).json["batch"]["id"]
        done = api.wait(api.shell("seq 3; echo hits > hits.out", name="Count hits"))["id"]
        api.wait(batch)
        api.submit("app=sh&cpu=2&script=sleep%20600", {"require": at("lab-b")})
        for _ in range(3):
            api.submit("app=align&script=sleep%20600", {"name": "Align reads"})
        stuck = api.shell("true", require='TARGET.Region == "EU"')
        page.goto(link(sites["home"]))
        expect(page.locator(".alerts li")).to_have_count(2)
        views = ["overview?cluster=lab-b/main", "clusters", "jobs", f"jobs/{done}", f"jobs/{stuck}"]
        photograph(page, tmp_path, [*views, f"batch/{batch}", "usage?span=1+hour"])
        page.goto(link(sites["lab-b"]))
        expect(page.locator("h1")).to_have_text("lab-b/main")
        (tmp_path / "here").mkdir()
        photograph(page, tmp_path / "here", ["here?state=all"])
        sites["home"].lidc("cancel", "--state", "Pending,Running", "--yes")
