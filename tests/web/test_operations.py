"""Metrics, probes, JSON logs, completion, and the demo that stays."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import LIDC, SHELL_APP, Site, eventually
from tests.requirements import need_program
from tests.web.api import Api

pytestmark = pytest.mark.xdist_group("web")


def scrape(api):
    families = text_string_to_metric_families(api.get("/metrics").content.decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_a_monitored_agent_loads_http_late_counts_its_jobs_and_logs_their_ids(sites):
    site, port = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False), sites.address()
    with open(site.dir / "lidc.toml", "a") as file:
        file.write(f'\n[http]\nmonitor = "{port}"\n')
    site.env["PYTHONPROFILEIMPORTTIME"] = "1"
    with open(site.log, "ab") as log:
        site.process = site.popen("agent", "--log-format", "json", stderr=log)
    del site.env["PYTHONPROFILEIMPORTTIME"]
    api, monitor, heavy = (
        Api.of(site),
        Api(f"http://{port}"),
        re.compile(r"aiohttp|prometheus|lidc_agent\.web"),
    )
    assert not heavy.search(site.log.read_text())

    # As a kubelet asks: by the pod's address, with no token.
    assert [monitor.get(path, headers={"Host": "pod"}).content for path in ("/healthz", "/readyz")] == [
        b"ok\n"
    ] * 2
    assert heavy.search(site.log.read_text())
    for path in ("/", "/v1/me", "/openapi.json"):
        Api(monitor.url, api.token).get(path, status=404)
    before = scrape(monitor)
    done = [api.wait(api.shell(script))["id"] for script in ("true", "false")]
    waiting, running = api.shell("true", require="false"), api.shell("sleep 100")
    expected = {("lidc_jobs", state): 1 for state in ("Completed", "Failed", "Pending", "Running")}
    expected |= {("lidc_waiting_jobs", "job"): 1, ("lidc_cpus", "held"): 1, ("lidc_cpus", "offered"): 4}
    eventually(lambda: expected.items() <= scrape(monitor).items(), 20)
    after = scrape(api)
    assert (
        after["lidc_usage_cpu_seconds_total", "given"] > before["lidc_usage_cpu_seconds_total", "given"] == 0
    )
    assert {key[-2:] for key in after.keys() - before.keys()} == {
        (route, "2xx") for route in ("submit", "status", "metrics")
    }
    for job in (waiting, running):
        api.cancel(job)

    (site.dir / "state/agent.sock").rename(site.dir / "state/aside")
    assert ("socket" in monitor.get("/readyz", status=503).error, monitor.get("/healthz").status) == (
        True,
        200,
    )
    (site.dir / "state/aside").rename(site.dir / "state/agent.sock")
    assert site.stop() == 0
    entries = [
        json.loads(line) for line in site.log.read_text().splitlines() if not line.startswith("import time")
    ]
    assert {entry.get("job") for entry in entries} == {None, *done, waiting, running}
    assert {entry["level"] for entry in entries} == {"info"}


def test_bash_completes_commands_apps_parameters_and_job_ids(served, admin, tmp_path):
    (tmp_path / "lidc").write_text(f'#!/bin/sh\nexec {" ".join(LIDC)} "$@"\n')
    (tmp_path / "lidc").chmod(0o755)
    script, job = served[0].lidc("completion", "bash").stdout, admin.shell("true")

    def complete(line, folder=served[0].dir):
        asking = f"COMP_WORDS=(lidc {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _lidc_completion lidc"
        # compopt works only under a real tab key.
        command = f'{script}\ncompopt() {{ echo "$2"; }}\n{asking}; echo "${{COMPREPLY[@]}}"'
        env = os.environ | {"LIDC_DIR": str(folder), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run([need_program("bash"), "-c", command], env=env, capture_output=True, text=True)
        assert done.stderr == ""
        return done.stdout.split()

    assert complete("da") == ["data", "dashboard"]
    assert complete("run CO") == ["compress"]
    assert complete("run compress ''") == ["nospace", "input="]
    assert complete("run compress input = gen") == ["default"]
    assert complete(f"logs --dir {served[0].dir} {job[:15]}", tmp_path / "none") == [job]
    assert complete("status ''", tmp_path / "none") == []


def test_the_demo_can_leave_an_overlay_to_explore(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path), "PATH": str(tmp_path)}
    shown = subprocess.run(
        [*LIDC, "demo", "--keep"], env=env, capture_output=True, text=True, check=True
    ).stdout
    agents = [psutil.Process(int(pid)) for pid in re.search(r"  kill (.*)", shown)[1].split()]
    try:
        folder = Path(re.search("LIDC_DIR=(.*)", shown)[1])
        api = Api.of(Site(folder.parent, folder.name))
        expected = {"Pending": 1, "Running": 1, "Completed": 2, "Failed": 0, "Cancelled": 0}
        eventually(lambda: api.get("/v1/jobs").json["counts"] == expected, 20)
        assert [peer["state"] for peer in api.get("/v1/peers").json["clusters"]] == ["alive"] * 3
        api.cancel(api.get("/v1/jobs?state=Running").json["jobs"][0]["id"])
    finally:
        for agent in agents:
            agent.terminate()
