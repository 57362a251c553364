"""Jobs and data over HTTP, against real agents."""

import gzip
import os
import random
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.client import IncompleteRead
from urllib.parse import urlsplit

import pytest

from lidc_agent.protocol.jobs import LOG_PAGE_BYTES
from lidc_agent.web.callers import MAX_REQUESTS_PER_USER
from lidc_agent.web.server import MAX_CONNECTIONS
from tests.processes import eventually, two_partners
from tests.web.api import Api

pytestmark = pytest.mark.xdist_group("web")

NO_JOB = "/ndn/k8s/status/aaaaaa-aaaaaaaaaaaaaaaa"
NOWHERE = 'TARGET.Region == "Moon"'


def test_a_file_goes_in_a_job_runs_at_another_org_and_its_result_comes_out(served, ada):
    stored = ada.ask("PUT", "/ndn/k8s/data/a/in/my%20genome.fa", b"ACGT" * 5000, status=201).json
    made = ada.submit("mem=1&cpu=1&app=compress", {"params": {"input": stored["name"]}}, status=201)
    job = ada.get(f"{made.headers['Location']}?wait=50").json
    assert (job["state"], job["cluster"], job["exit_code"]) == ("Completed", "b/main", 0)
    assert gzip.decompress(ada.get(job["outputs"][0]).content) == b"ACGT" * 5000
    assert [file["path"] for file in ada.get(job["result"]).json["files"]] == ["my genome.fa.gz"]
    assert f"accepted job {job['id']} of ada@a" in served[1].log.read_text()
    assert "granted to b/main" in str(ada.get(f"/ndn/k8s/status/{job['id']}/why").json["history"])


def test_a_job_has_the_fields_of_the_command_lines(served, admin):
    job = admin.wait(admin.shell("true"))
    told = served[0].json("status", job["id"])
    assert {key: job[key] for key in told} == told


def test_a_request_cannot_name_a_file_on_the_agents_disk(served, admin):
    (secret := served[0].cwd / "secret.txt").write_text("not for HTTP")
    for name, body in ((f"&input={secret}", None), ("", {"params": {"input": "secret.txt"}})):
        assert "is not in the lake" in admin.submit(f"app=compress{name}", body, status=400).error
    assert "secret" not in served[0].lidc("data", "ls").stdout


def test_a_repeated_request_is_one_job_only_with_its_key(ada, bob):
    def job(api, script, key=None):
        return api.submit(f"app=sh&script={script}", headers=key and {"Idempotency-Key": key}).json["id"]

    first = job(ada, "true", "k")
    assert job(ada, "true", "k") == first
    others = (
        job(ada, "true", "l"),
        job(ada, "false", "k"),
        job(bob, "true", "k"),
        job(ada, "true"),
        job(ada, "true"),
    )
    assert len({first, *others}) == 6


def test_a_log_is_followed_while_the_job_runs_until_it_is_cancelled(ada):
    job = ada.shell("echo begun; sleep 100")
    with ada.begin("GET", f"/ndn/k8s/status/{job}/logs?follow=true") as log:
        assert log.readline() == b"begun\n"
        assert ada.cancel(job)["state"] == "Cancelled"
        assert log.read() == b""


@pytest.mark.parametrize("size", [0, 10, LOG_PAGE_BYTES, 2 * LOG_PAGE_BYTES, 5 * LOG_PAGE_BYTES + 7])
def test_the_tail_of_a_log_is_its_last_bytes(ada, size):
    job = ada.wait(ada.shell(f"seq 300000 | head -c {size}"))["id"]
    whole = ada.get(f"/ndn/k8s/status/{job}/logs").content
    assert (len(whole), ada.get(f"/ndn/k8s/status/{job}/logs?tail=100").content) == (size, whole[-100:])


def test_a_failed_jobs_streams_files_and_usage_can_be_read(ada):
    job = ada.wait(ada.shell("printf out; printf error >&2; printf detail >tool.log; false"))
    logs = f"/ndn/k8s/status/{job['id']}/logs"
    assert ada.get(f"{logs}?stream=stdout&attempt=1").content == b"out"
    assert ada.get(f"{logs}?stream=stderr&tail=3").content == b"ror"
    ada.get(f"{logs}?attempt=2", status=409)
    assert ada.get(f"{job['partial']}/tool.log").content == b"detail"
    assert (job["result"], job["peak_memory_bytes"] > 0, job["cpu_seconds"] > 0) == (None, True, True)


def test_any_range_of_a_file_is_those_bytes(ada):
    content, path = random.Random(0).randbytes(size := 5 * 2**20 + 3), "/ndn/k8s/data/a/large"
    ada.ask("PUT", path, content)
    whole = ada.get(path, status=200)
    assert whole.content == content
    assert ada.ask("HEAD", path).headers["Content-Length"] == str(size)
    spans = {
        "0-0": (0, 1),
        "1048575-5242880": (2**20 - 1, size - 2),
        "-5": (size - 5, size),
        "7-99999999": (7, size),
    }
    for text, (start, stop) in (spans | {f"{2**22}-": (2**22, size), "-99999999": (0, size)}).items():
        part = ada.get(
            path, headers={"Range": f"bytes={text}", "If-Range": whole.headers["ETag"]}, status=206
        )
        assert (part.content, part.headers["Content-Range"]) == (
            content[start:stop],
            f"bytes {start}-{stop - 1}/{size}",
        )
    for text in (f"{size}-", "-0", "5-2", "-", "x-y"):
        assert (
            ada.get(path, headers={"Range": f"bytes={text}"}, status=416).headers["Content-Range"]
            == f"bytes */{size}"
        )
    ada.ask("PUT", path, b"")
    assert (
        ada.get(path, headers={"Range": "bytes=1-", "If-Range": whole.headers["ETag"]}, status=200).content
        == b""
    )
    assert ada.get(whole.headers["Content-Location"], headers={"Range": "bytes=0-8"}).content == content[:9]
    ada.ask("DELETE", path, status=204)
    ada.get(path, status=404)


def test_a_damaged_file_is_not_served_as_sound(served, ada):
    content = random.Random(1).randbytes(5 * 2**20 + 1)
    ada.ask("PUT", "/ndn/k8s/data/a/damaged", content)
    [blob] = [
        path for path in (served[0].dir / "lake/blobs").iterdir() if path.stat().st_size == len(content)
    ]
    blob.chmod(0o600)
    with open(blob, "r+b") as file:
        os.pwrite(file.fileno(), b"rot", 2**22 + 9)
    assert (
        "hash"
        in ada.get("/ndn/k8s/data/a/damaged", headers={"Range": "bytes=4194304-4194305"}, status=502).error
    )
    assert "uploading it again" in ada.get("/ndn/k8s/data/a/damaged", status=502).error

    # Nothing checks a file in place before it is served, so its download breaks off at the bad chunk.
    (in_place := served[0].cwd / "in-place").write_bytes(content)
    served[0].lidc("data", "put", "--in-place", in_place, "a/in-place")
    served[0].lidc("data", "share", "a/in-place", "--public")
    with open(in_place, "r+b") as file:
        os.pwrite(file.fileno(), b"rot", 2**22 + 9)
    with pytest.raises((IncompleteRead, ConnectionError)):
        ada.get("/ndn/k8s/data/a/in-place")


def test_another_user_and_the_admin_see_neither_a_job_nor_its_data(ada, bob, admin):
    job = ada.wait(ada.shell("echo private | tee a.out"))
    for other in (bob, admin):
        for path in (
            *(f"/ndn/k8s/status/{job['id']}{more}" for more in ("", "/logs", "/why")),
            *job["outputs"],
        ):
            other.get(path, status=404)
        other.ask("POST", f"/ndn/k8s/status/{job['id']}/cancel", status=404)
        other.ask("DELETE", job["result"], status=404)
        assert job["id"] not in str(other.get("/v1/jobs?limit=200").json)
    ada.ask("PUT", "/ndn/k8s/data/a/adas", b"1")
    bob.ask("PUT", "/ndn/k8s/data/a/adas", b"2", status=422)


def test_jobs_are_listed_newest_first_by_page_and_state(served):
    cy = Api.of(served[0], "--user", "cy")
    jobs = [cy.shell("true", require=NOWHERE) for _ in range(5)]
    cy.cancel(jobs[1])
    first = cy.get("/v1/jobs?limit=2&state=Pending").json
    second = cy.get(f"/v1/jobs?limit=2&state=Pending&before={first['next']}").json
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == [jobs[n] for n in (4, 3, 2, 0)]
    assert (second["next"], first["counts"]["Pending"], first["counts"]["Cancelled"]) == (None, 4, 1)
    assert cy.get("/v1/usage").json["periods"] == []
    for job in jobs:
        cy.cancel(job)


def test_the_admin_learns_what_is_stuck_and_busy_but_nothing_that_a_user_wrote(served, ada, admin):
    def pending_reasons():
        return {
            one["cause"]: (one["jobs"], one["stuck"], one["clusters"])
            for one in admin.get("/v1/activity").json["holdups"]
        }

    jobs = [ada.submit("app=sh&cpu=4&script=sleep%20100").json["id"] for _ in range(3)]
    jobs += [ada.shell("true", require=NOWHERE), ada.submit("app=sh&cpu=99&script=true").json["id"]]
    jobs += [ada.submit(f"app=compress&input=job:{jobs[0]}/a.out").json["id"]]
    expected = {"busy": (2, False, ["b/main"]), "job": (1, True, ["b/main"]), "size": (1, True, ["b/main"])}
    eventually(lambda: pending_reasons() == expected | {"inputs": (1, False, [])}, 20)
    told = admin.get("/v1/activity")
    assert told.json["granted"] == {"b/main": 1}
    assert not [word for word in ("Moon", "ada", *jobs) if word.encode() in told.content]
    [load] = Api.of(served[1], "--admin").get("/v1/activity").json["running_here"]
    assert (load["org"], load["held"]["cpu"]) == ("a", 4)
    assert "admin's token" in ada.get("/v1/activity", status=403).error
    for job in reversed(jobs):
        ada.cancel(job)
    assert pending_reasons() == {}


def test_peers_apps_groups_and_usage_are_those_of_the_command_line(served, ada, admin):
    ada.wait(ada.shell("true"))
    [told], peers = served[0].json("peers"), ada.get("/v1/peers").json
    assert [peer["cluster"] for peer in peers["clusters"]] == [peers["agent"], "b/main"]
    assert all(peers["clusters"][1][key] == told[key] for key in ("key", "state", "apps", "send", "accept"))
    assert ada.get("/v1/apps").json == served[0].json("apps")
    groups = ada.get("/v1/groups").json
    assert sorted([*groups["unplaced"], *(c for g in groups["groups"] for c in g["clusters"])]) == [
        "a/main",
        "b/main",
    ]
    [row] = [row for row in served[0].json("usage", "--by", "org,user") if row["user"] == "ada@a"]
    periods = ada.get("/v1/usage?step=minute&count=60").json["periods"]
    assert {(period["direction"], period["org"]) for period in periods} == {("received", "b")}
    assert sum(period["cpu_hours"] for period in periods) == pytest.approx(row["cpu_hours"])


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/ndn/k8s/compute/cpu=1", None, 400, "app=NAME"),
        ("POST", "/ndn/k8s/compute/app=sh&cpu=lots", None, 400, "cpu: 'lots'"),
        ("POST", "/ndn/k8s/compute/app=sh", None, 400, "script"),
        ("POST", "/ndn/k8s/compute/app=compres", None, 422, "Did you mean 'compress'"),
        ("POST", "/ndn/k8s/compute/app=compress&input=lake:a/none", None, 422, "a/none"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true", b"{", 400, "JSON"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true", {"requires": ""}, 400, "`requires`"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true", {"require": "1 +"}, 400, "require"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true", {"attrs": {"Owner": "bob"}}, 400, "Owner"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true", {"attrs": {"N": 2**70}}, 400, "64 bits"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true", {"rank": "1" * 2**19}, 413, "512KiB"),
        ("POST", "/ndn/k8s/compute/app=sh&script=true?cpu=2", None, 400, "`cpu`"),
        ("GET", "/ndn/k8s/compute/app=sh", None, 405, "POST"),
        ("GET", "/ndn/k8s/status/7", None, 400, "not a job id"),
        ("GET", NO_JOB, None, 404, "no job"),
        ("GET", f"{NO_JOB}?wait=61", None, 400, "wait"),
        ("GET", "/ndn/k8s/data/a/x/%2E%2E/y", None, 400, "'..'"),
        ("GET", "/ndn/k8s/data/nobody/x", None, 404, "no org named"),
        ("PUT", "/ndn/k8s/data/b/x", b"1", 422, "only under a/"),
        ("PUT", "/ndn/k8s/data/a/x", [b"1"], 411, "Content-Length"),
        ("PUT", "/ndn/k8s/data/a/caf%E9", b"1", 400, "not UTF-8"),
        ("POST", "/ndn/k8s/compute/app=sh&script=echo%20%ff", None, 400, "not UTF-8"),
        ("GET", "/v1/jobs?state=%ff", None, 400, "not UTF-8"),
        ("GET", "/ndn/k8s/data/a/caf%C3%A9", None, 404, "café"),
        ("GET", "/v1/jobs?state=Lost", None, 400, "state"),
        ("GET", "/dashboard/..%2Fserver.py", None, 404, "no route"),
    ],
)
def test_a_bad_request_is_told_its_cause(ada, method, path, body, status, words):
    assert words in ada.ask(method, path, body, status=status).error


def test_a_users_many_requests_and_idle_connections_shut_nobody_else_out(ada, bob):
    job, address = bob.shell("true", require=NOWHERE), urlsplit(bob.url)
    held = [bob.begin("GET", f"/ndn/k8s/status/{job}/logs?follow=true") for _ in range(MAX_REQUESTS_PER_USER)]
    idle = []
    try:
        assert "at once" in bob.get("/v1/me", status=429).error
        for number in range(MAX_CONNECTIONS):
            idle.append(socket.create_connection((address.hostname, address.port), 30))
            if number % 64 == 63:
                ada.get("/v1/me")
        assert idle[0].recv(1) == b""
        bob.get("/v1/me", status=429)
    finally:
        for connection in (*held, *idle):
            connection.close()
    eventually(lambda: bob.begin("GET", "/v1/me").status == 200)
    bob.cancel(job)


def test_schemathesis_finds_no_fault(tmp_path):
    # Its own agents, since with an admin's token it may pause one or deny its partner.
    (tmp_path / "sites").mkdir()
    with contextmanager(two_partners)(tmp_path / "sites") as served:
        fuzz(served, tmp_path)


def fuzz(served, tmp_path):
    api = Api.of(served[0], "--user", "fuzz", "--admin")
    job = api.wait(api.shell("echo hello | tee a.out"))["id"]
    api.ask("PUT", "/ndn/k8s/data/a/fuzz", b"0123456789")
    # It is run twice: as the document stands, and with names that exist, so that it sees answers that succeed.
    (tmp_path / "real.toml").write_text(
        f'[parameters]\n"path.id" = "{job}"\n"path.org" = "a"\n'
        '"path.path" = "fuzz"\n"path.name" = "app=sh&script=true"\n'
    )
    # A body that breaks the schema by being too long is rightly refused with 413.
    (tmp_path / "plain.toml").write_text(
        "[checks.negative_data_rejection]\n"
        'expected-statuses = [400, 401, 403, 404, 405, 406, 409, 413, 415, 422, 428, 429, "5xx"]\n'
    )
    for config, phases in (("plain.toml", "examples,coverage,fuzzing"), ("real.toml", "fuzzing")):
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "--config-file",
            config,
            "run",
            f"{api.url}/openapi.json",
        ]
        command += [
            "-H",
            f"Authorization: Bearer {api.token}",
            "--seed=1",
            "--max-examples=12",
            f"--phases={phases}",
        ]
        # No schema can say which apps, parameters and expressions exist, so some of its requests must be refused.
        command += ["--checks=all", "--exclude-checks=positive_data_acceptance", "--generation-database=none"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    served[0].lidc("revoke", "--user", "fuzz")  # Cancels whatever it has left waiting.
