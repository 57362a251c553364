"""Batches, several waits and sharing over HTTP, against real agents."""

import gzip

import pytest

pytestmark = pytest.mark.xdist_group("web")

COMPRESS = "/v1/batches/ndn/k8s/compute/app=compress"


def test_batches_chain_by_sample_and_several_jobs_are_awaited(ada):
    rows = {name: {"script": f"echo {name} > {name}.out"} for name in ("x", "y")} | {
        "z": {"script": "sleep 600"}
    }
    first = ada.ask("POST", "/v1/batches/ndn/k8s/compute/app=sh", {"samples": rows}, status=201).json
    second = ada.ask("POST", COMPRESS, {"each": [f"input=job:{first['batch']['id']}/*/{{sample}}.out"]}).json
    x, y, z = (job["id"] for job in second["samples"].values())
    ended = ada.ask("POST", "/v1/wait", {"jobs": [y, x]}).json["jobs"]
    assert [gzip.decompress(ada.get(job["outputs"][0]).content) for job in ended] == [b"y\n", b"x\n"]
    assert [
        job["id"] for job in ada.ask("POST", "/v1/wait", {"jobs": [z, x], "until": "any"}).json["jobs"]
    ] == [x]
    ada.cancel(first["batch"]["id"])
    assert (
        ada.wait(z)["state"]
        == ada.get(f"/v1/batches/{second['batch']['id']}").json["batch"]["state"]
        == "Failed"
    )


@pytest.mark.parametrize(
    "body",
    [
        {"samples": {"x": {"input": __file__}}},
        {"samples": {"x": {}}, "params": {"INPUT": __file__}},
        {"each": [f"input={__file__}*"]},
        {"each": [__file__]},
        {},
    ],
)
def test_a_batch_reads_nothing_from_the_agents_disk(ada, body):
    ada.ask("POST", COMPRESS, body, status=400)


def test_a_dataset_is_listed_shared_and_taken_back(ada, bob):
    path = "/ndn/k8s/data/a/lent/x.txt"
    ada.ask("PUT", path, b"x")
    bob.ask("PATCH", path, {"public": True}, status=404)
    ada.ask("PATCH", path, {"with": ["bob@a"], "pinned": True}, status=204)
    [found] = ada.get("/v1/datasets?prefix=lent/").json
    assert (found["shared_with"], found["pinned"], bob.get(path).content) == (["bob@a"], True, b"x")
    ada.ask("PATCH", path, {"private": True})
    bob.get(path, status=404)
