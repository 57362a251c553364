"""Finding, cancelling and retrying jobs on the command line and over HTTP, against real agents."""

from tests.web.api import Api

NOWHERE = 'TARGET.Region == "Moon"'


def test_a_named_job_is_found_shown_and_retried(partners):
    a, _ = partners
    words = (
        "sh",
        "script=exit 3",
        "--name",
        "found é",
        "--label",
        "step=1",
        "--max-mem",
        "2GiB",
        "--mem",
        "1GiB",
    )
    job = a.lidc("submit", *words).stdout.strip()
    shown = [" ".join(line.split()) for line in a.lidc("wait", job[7:14], status=1).stdout.splitlines()]
    assert {"name found é", "label step=1", "param script=exit 3"} <= set(shown)
    assert {"size", "submitted", "started", "ended"} <= {line.split()[0] for line in shown}
    assert "found é  step=1" in a.lidc("jobs", "--label", "step", "--state", "failed", "--since", "1h").stdout
    assert "add --yes" in a.lidc("retry", "--name", "found*", status=2).stderr
    [retry] = a.json("retry", "--name", "found*", "--yes", "--mem", "1500MiB")
    assert (retry["retry_of"], retry["memory_mib"], retry["params"]) == (job, 1500, {"script": ["exit 3"]})
    assert [one["id"] for one in a.json("jobs", "--name", "found*", "--limit", "1")] == [retry["id"]]
    assert "do not go with --here" in a.lidc("jobs", "--here", "--name", "found*", status=2).stderr


def test_jobs_are_cancelled_by_ids_or_by_a_confirmed_filter(partners):
    a, _ = partners
    api = Api.of(a)
    jobs = [api.shell("true", require=NOWHERE, labels={"doomed": "yes"}) for _ in range(4)]
    assert "cancels 4 jobs; add --yes" in a.lidc("cancel", "--label", "doomed=yes", status=2).stderr
    a.lidc("cancel", jobs[0], "aaaaaa-aaaaaaaaaaaaaaaa", status=1)
    assert [job["id"] for job in a.json("cancel", jobs[1][7:14], jobs[2])] == jobs[1:3]
    assert [job["id"] for job in a.json("cancel", "--label", "doomed=yes", "--yes")] == [jobs[0], jobs[3]]


def test_the_tab_key_completes_short_ids_and_samples(partners, monkeypatch):
    a, _ = partners
    (a.cwd / "tab.csv").write_text("sample,script\nliver,exit 1\nlung,true\n")
    batch = a.lidc("submit", "sh", "--each", "tab.csv").stdout.strip()
    a.lidc("wait", batch, status=1)

    def completions(line):
        with monkeypatch.context() as patch:
            for key, value in (
                ("_LIDC_COMPLETE", "bash_complete"),
                ("COMP_WORDS", line),
                ("COMP_CWORD", "2"),
            ):
                patch.setitem(a.env, key, value)
            return sorted(word.removeprefix("plain,") for word in a.lidc().stdout.split())

    assert completions(f"lidc status {batch[7:13]}") == [batch]
    assert completions(f"lidc logs {batch}/l") == [f"{batch}/liver", f"{batch}/lung"]
    assert completions(f"lidc retry {batch[7:13]}/") == [f"{batch[7:13]}/liver"]


def test_http_has_the_same_filters_and_short_ids(partners):
    api = Api.of(partners[0])
    body = {
        "samples": {"s 1": {"script": "true"}},
        "require": NOWHERE,
        "name": "web",
        "labels": {"a": "1", "b": "2"},
    }
    batch = api.ask("POST", "/v1/batches/ndn/k8s/compute/app=sh", body).json["batch"]["id"]
    job = api.get(f"/ndn/k8s/status/{batch[7:14]}%2Fs%201").json
    assert (job["sample"], job["name"], job["labels"]) == ("s 1", "web", body["labels"])
    found = api.get("/v1/jobs?name=w*&label=a=1&label=b&state=Pending&state=Running").json["jobs"]
    assert [one["id"] for one in found] == [job["id"]]
    for route in ("cancel", "retry"):
        assert "give a filter" in api.ask("POST", f"/v1/jobs/{route}", {}, status=400).error
    assert api.ask("POST", "/v1/jobs/cancel", {"name": "web"}).json["jobs"][0]["state"] == "Cancelled"
    [retry] = api.ask("POST", "/v1/jobs/retry", {"ids": [batch], "cpu": 2}).json["jobs"]
    assert (retry["retry_of"], retry["batch"], retry["cpu"]) == (job["id"], batch, 2)
    assert list(api.ask("POST", "/v1/jobs/retry", {"ids": [job["id"]]}).json["errors"]) == [retry["id"]]
    assert api.ask("POST", "/v1/jobs/cancel", {"ids": [batch]}).json["jobs"][0]["state"] == "Cancelled"
