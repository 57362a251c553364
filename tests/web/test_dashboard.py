"""The dashboard in headless Chromium, served by real agents. Screenshots are left in each test's folder."""

import math
import re
from itertools import combinations
from statistics import correlation

import pytest
from playwright.sync_api import expect

from tests.processes import SHELL_APP, eventually
from tests.web import crowded
from tests.web.api import Api
from tests.web.browser import PHONE, confirm, fact, link, open_as, photograph, visit

pytestmark = pytest.mark.xdist_group("web")

MARKUP = "<img src=x onerror=document.title=1>"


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
    expect(page.locator(".alerts")).to_contain_text("requirements are not met: b/main")
    page.click(f".alerts >> text={job}")
    expect(page.locator(".verdicts")).to_contain_text(MARKUP)
    page.click("text=Cancel job")
    confirm(page, "Cancel the job")
    expect(page.locator(".detail .badge")).to_have_text("Cancelled")
    assert (page.locator("main img").count(), "lidc_" in page.url) == (0, False)
    assert all(url.startswith(admin.url) for url in asked)


def test_a_user_sees_only_their_own_jobs_whose_logs_and_files_stay_text(served, page, ada):
    eve, theirs = Api.of(served[0], "--user", "eve"), ada.shell("true")
    job = eve.wait(
        eve.shell(f"printf '\\033[1;31m{MARKUP}\\033[0m\\033[2J\\342\\200\\256end' | tee '{MARKUP}.out'")
    )["id"]
    open_as(page, eve, f"jobs/{job}")
    expect(page.locator(".log")).to_have_text(f"{MARKUP}\\u202eend")
    expect(page.locator(".history")).to_contain_text("completed on b/main")
    expect(page.locator("tbody .id")).to_have_text([job])
    with page.expect_download() as saving:
        page.get_by_role("button", name=f"{MARKUP}.out").click()
    assert MARKUP in saving.value.path().read_text()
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


def test_signing_out_withdraws_the_token(served, page):
    open_as(page, api := Api.of(served[0], "--user", "fay"), "jobs")
    expect(page.locator("nav a")).to_have_text(["Overview", "Clusters", "Jobs", "Usage"])
    with page.expect_response("**/sign-out"):
        page.click("text=Sign out")
    expect(page.locator("h2")).to_have_text(["You are not signed in"])
    assert "withdrawn" in api.get("/v1/me", status=401).error


@pytest.mark.long
def test_a_jobs_details_each_log_and_every_output_can_be_reached(served, page, ada):
    script = "seq 30000; for n in $(seq 60); do echo $n > $n.out; done"
    job = ada.wait(ada.shell(script, name="Long log"))
    told = ada.wait(ada.submit(f"app=compress&input={job['outputs'][0]}").json["id"])
    open_as(page, ada, f"jobs/{job['id']}")
    expect(fact(page, "Name")).to_have_text("Long log")
    expect(fact(page, "Parameters")).to_have_text(f"script={script}")
    expect(fact(page, "Used")).to_contain_text(re.compile("of memory at its peak, .* s of CPU time"))
    expect(page.locator(".cut")).to_contain_text("only the end of the log")
    with page.expect_download() as saving:
        page.click("text=Save the whole log")
    assert saving.value.path().read_text().split() == [str(n) for n in range(1, 30_001)]
    page.click("text=Show all 60")
    expect(page.locator(".file")).to_have_count(60)

    page.route("**/9.out", lambda route: route.fulfill(status=404), times=1)
    page.click("text='9.out'")
    expect(page.locator(".outcome")).to_contain_text("The agent no longer has that.")
    page.route("**/9.out", lambda route: route.abort(), times=1)
    page.click("text='9.out'")
    expect(page.locator(".outcome")).to_contain_text("The agent is not answering.")

    visit(page, f"jobs/{told['id']}")
    expect(fact(page, "Inputs")).to_have_text(f"input={told['inputs']['input'][0]}")
    failed = ada.wait(
        ada.submit("app=sh&retries=1", {"params": {"script": "date +%N; false"}, "retry_failed": True}).json[
            "id"
        ]
    )["id"]
    first, second = (ada.get(f"/ndn/k8s/status/{failed}/logs?attempt={n}").content.decode() for n in (1, 2))
    visit(page, f"jobs/{failed}")
    expect(page.locator(".log")).to_have_text(second)
    page.click("text='Attempt 1'")
    expect(page.locator(".log")).to_have_text(first)
    assert first != second


def test_a_batch_lists_failed_samples_first_and_its_buttons_say_what_they_touch(served, page, admin):
    failing = "patient-0042_tumour_replicate-3_with-a-name-that-is-too-long-for-any-column"
    rows = {"a": {"script": "true"}, "b": {"script": "sleep 600"}, failing: {"script": "false"}}
    made = admin.ask("POST", "/v1/batches/ndn/k8s/compute/app=sh", {"samples": rows}).json
    batch = made["batch"]["id"]

    def agrees_with_the_command_line(*states):
        expect(page.locator("tbody .badge")).to_have_text(list(states))
        told = served[0].json("status", batch)
        expect(page.locator(".summary .badge").first).to_have_text(told["state"])
        expect(fact(page, "Samples")).to_have_text(told["reason"])

    open_as(page, admin, "jobs")
    page.fill("input", "TUMOUR_rep")
    page.reload()
    expect(page.locator("tbody .id")).to_have_text([made["samples"][failing]["id"]])
    expect(page.locator("input")).to_have_value("TUMOUR_rep")
    page.click(f"text={failing}")
    expect(page.locator("td.name")).to_have_text([failing, "b", "a"])
    agrees_with_the_command_line("Failed", "Running", "Completed")
    page.click("text=Cancel 1 job")
    confirm(page, "Cancel 1 job")
    agrees_with_the_command_line("Failed", "Cancelled", "Completed")
    page.click("text=Retry 2 jobs")
    confirm(page, "Retry 2 jobs")
    expect(page.locator(".outcome")).to_contain_text("Retried 2 jobs.")
    agrees_with_the_command_line("Failed", "Running", "Completed")

    # A job that ends while the question is open was not counted, so it is left alone.
    page.click("text=Retry 1 job")
    admin.cancel(admin.get(f"/v1/batches/{batch}").json["samples"]["b"]["id"])
    agrees_with_the_command_line("Failed", "Cancelled", "Completed")
    confirm(page, "Retry 1 job")
    expect(page.locator(".outcome")).to_contain_text("Retried 1 job.")
    agrees_with_the_command_line("Failed", "Cancelled", "Completed")


def test_selection_focus_and_scrolling_survive_changes_and_a_later_page_stays_true(served, page):
    gil = Api.of(served[0], "--user", "gil")
    rows = {f"s{n}": {"script": f"echo {n}"} for n in range(52)}
    made = gil.ask("POST", "/v1/batches/ndn/k8s/compute/app=sh", {"samples": rows, "require": "false"}).json
    jobs = [job["id"] for job in gil.get("/v1/jobs?limit=200").json["jobs"]]
    open_as(page, gil, "jobs")
    row = page.locator(f"[data-job='{jobs[40]}']")
    row.locator("a.id").focus()
    row.locator("a.id").select_text()
    state = "[String(getSelection()), document.activeElement.textContent, scrollY > 0]"
    gil.cancel(jobs[40])
    expect(row.locator(".badge")).to_have_text("Cancelled")
    assert page.evaluate(state) == [jobs[40], jobs[40], True]

    page.click(".choices >> text=Pending")
    expect(page.locator(".foot")).to_contain_text("1 to 50 of 51")
    page.click("text=Older")
    expect(page.locator(".foot")).to_contain_text("51 to 51 of 51")
    gil.ask("POST", "/v1/jobs/cancel", {"ids": jobs[:7]})
    page.reload()
    expect(page.locator(".foot")).to_contain_text("44 to 44 of 44")
    gil.cancel(jobs[-1])
    expect(page.locator(".foot")).to_contain_text("1 to 43 of 43")
    gil.cancel(made["batch"]["id"])


def test_on_a_phone_the_map_is_legible_and_keys_reach_clusters_and_jobs(served, page, ada):
    job = ada.wait(ada.shell("true"))["id"]
    page.set_viewport_size(PHONE)
    open_as(page, ada, "overview")
    expect(page.locator(".map .name")).to_have_count(2)
    assert all(name.bounding_box()["height"] >= 12 for name in page.locator(".map .name").all())
    page.focus("input")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".chosen-cluster h2")).to_have_text("b/main")
    expect(page.locator("[data-cluster='b/main']")).to_be_focused()
    page.click("nav >> text=Jobs")
    page.press(opener := f"[data-job='{job}'] a.id", "Enter")
    expect(page.locator(".detail .badge")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.locator(opener)).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.long
def test_an_admin_ends_a_guests_job_with_a_reason_and_pauses_and_resumes(served, page, ada):
    job = ada.shell("sleep 600")
    open_as(page, Api.of(served[1], "--admin"), "here")
    expect(page.locator("tbody tr", has_text=job)).to_contain_text("ada@a")
    running = served[1].json("jobs", "--here", "--state", "Running")
    assert sorted(page.locator("tbody .id").all_inner_texts()) == sorted(row["id"] for row in running)
    page.get_by_role("button", name=f"End job {job}").click()
    page.fill("dialog input", "see https://b/main2")
    confirm(page, "End the job")
    expect(page.locator(".outcome")).to_contain_text("Ended 1 job.")
    eventually(lambda: b"see https://b/main2" in ada.get(f"/ndn/k8s/status/{job}/why").content)
    ada.cancel(job)

    page.click("text=Pause…")
    page.fill("dialog [name=reason]", "new disks")
    confirm(page, "Pause")
    try:
        eventually(lambda: served[0].json("peers")[0]["paused"] == "paused by its admin (new disks)")
    finally:
        page.click("text='Resume'")
    eventually(lambda: served[0].json("peers")[0]["takes_our_jobs"])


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


@pytest.mark.long
def test_200_clusters_and_10000_jobs_stay_readable(sites, page, tmp_path):
    site = sites.org("zurich", apps={"sh.toml": SHELL_APP})
    site.lidc("run", "sh", "script=true")
    site.stop()
    crowded.fill(site, tmp_path / "keys")
    page.goto(link(site.start()))
    expect(page.locator(".node")).to_have_count(crowded.CLUSTERS)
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
    page.click(".choices >> text=Failed")
    expect(page.locator(".foot")).to_contain_text("1 to 50 of 99")
    page.click("text=Older")
    expect(page.locator("tbody .badge")).to_have_text(["Failed"] * 49)
    page.click("nav >> text=Usage")
    expect(page.locator(".chart")).to_have_count(2)
    expect(page.locator("tbody tr")).to_have_count(2 * len(crowded.CITIES))
    job = site.json("jobs", "--limit", 1)[0]["id"]
    photograph(page, tmp_path, ["overview", "clusters", "jobs", f"jobs/{job}", "here?state=all", "usage"])
