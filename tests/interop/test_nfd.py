"""Agents that have no address, and meet through a forwarder alone."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from ndn.encoding import Name, parse_data

from lidc_agent.trust.invitations import InvitationToken
from tests.interop.forwarders import Forwarder, unwrapped
from tests.interop.programs import as_the_paper, ask, configure, fetch, newest
from tests.processes import eventually
from tests.requirements import need_ndn_program

COPY_APP = """
name = "copy"
command = ["sh", "-c", 'cp "$1" copy.out; echo "$2"', "sh", "{input}", "{word}"]
outputs = ["copy.out"]
params = { input = { type = "file" }, word = { type = "string" } }
resources.mem = "64MiB"
"""


@pytest.fixture(params=["stand-in", "NFD"])
def nfd(request):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        forwarder = Forwarder(Path(folder), request.param == "NFD").start()
        yield forwarder
        forwarder.stop()
    assert max(map(len, forwarder.seen)) <= 8800


def attached(sites, nfd, name, apps):
    site = configure(
        sites.org(name, apps=apps, start=False), {"nfd": f"unix://{nfd.path}"}, listen=None
    ).start()
    eventually(lambda: "attached to NFD" in site.log.read_text())
    return site


def answers(nfd, name):
    return ask(nfd.path, name, must_be_fresh=True) is not None


def test_orgs_join_and_run_a_private_job_through_nfd_alone_and_outlast_its_restart(sites, nfd, tmp_path):
    a, b = attached(sites, nfd, "a", {}), attached(sites, nfd, "b", {"copy.toml": COPY_APP})
    b.lidc("join", token := a.lidc("invite").stdout.strip())
    a.lidc("allow", "b")
    b.lidc("allow", "a")
    eventually(lambda: a.sees(b) == b.sees(a) == "alive")
    (tmp_path / "reads").write_bytes(content := b"patient-0451 " * 200_000)
    job = a.json("run", "copy", "input=reads", "word=confidential", "--out", "out")
    assert (job["cluster"], (tmp_path / "out/copy.out").read_bytes() == content) == ("b/main", True)
    assert a.lidc("logs", job["id"]).stdout == "confidential\n"

    assert sum(map(len, nfd.seen)) > 2 * len(content)
    secrets = b"patient-0451", b"confidential", InvitationToken.parse(token).secret
    assert not [secret for secret in secrets for wire in nfd.seen if secret in wire]
    pieces = (parse_data(packet)[0] for packet, _ in map(unwrapped, list(nfd.seen)) if packet[0] == 6)
    piece = next(name for name in pieces if "/sealed/" in Name.to_str(name))
    b.stop()
    a.stop()
    assert ask(nfd.path, piece) is None, "it was cached"

    a.start()
    b.start()
    eventually(lambda: a.sees(b) == "alive")
    nfd.stop()
    nfd.start()
    assert a.json("run", "copy", "input=reads", "word=again", "--out", "out")["state"] == "Completed"
    eventually(lambda: answers(nfd, "/ndn/k8s/compute/app%3Dcopy"))


def test_a_cluster_of_our_own_joins_through_nfd_and_prefixes_follow_its_apps_until_it_leaves(sites, nfd):
    a, second = attached(sites, nfd, "a", {}), sites.folder("second")
    token = a.lidc("invite", "--cluster", "second").stdout.strip()
    assert "--nfd" in second.lidc("join", token, status=1).stderr
    second.lidc("join", token, "--nfd", nfd.path, "--listen", sites.address())
    assert "only dials out" in a.lidc("invite", "--user", "bo", status=1).stderr
    configure(second, {"nfd": str(nfd.path)}, listen=None).start()
    eventually(lambda: [peer["state"] for peer in a.json("peers")] == ["alive"])
    a.stop()

    (second.dir / "apps/copy.toml").write_text(COPY_APP)
    eventually(lambda: any(b"register" in wire and b"app=copy" in wire for wire in nfd.seen))
    names = "/ndn/k8s/compute/app%3Dcopy", "/ndn/k8s/compute/cpu%3D1%26app%3Dcopy", "/ndn/k8s/status/x"
    assert all(answers(nfd, name) for name in names)
    second.lidc("leave")
    eventually(lambda: not any(answers(nfd, name) for name in names))
    assert second.process.poll() is None


def test_a_public_file_is_fetched_through_nfd_and_stays_in_its_cache(sites, nfd, tmp_path):
    a, name = attached(sites, nfd, "a", {}), "/ndn/k8s/data/a/refs/genome"
    (tmp_path / "genome").write_bytes(content := os.urandom(1_500_000))
    a.lidc("data", "put", "genome", "a/refs/genome")
    assert newest(nfd.path, name) is None
    a.lidc("data", "share", "a/refs/genome", "--public")
    assert (newest(nfd.path, name), fetch(nfd.path, f"{name}/v=1") == content) == (f"{name}/v=1", True)
    a.stop()
    assert ask(nfd.path, f"{name}/v=1/seg=100") == content[700_000:707_000]


@pytest.fixture
def ndnget():
    """Ask for it before `nfd`, which fails a test that has sent it no packet."""
    return need_ndn_program("ndnget")


def test_ndnget_fetches_a_public_file_through_nfd_and_from_the_agents_socket(ndnget, sites, nfd, tmp_path):
    command = [ndnget, "/ndn/k8s/data/a/refs/genome"]
    a = attached(sites, nfd, "a", {})
    (tmp_path / "genome").write_bytes(content := os.urandom(1_500_000))
    a.lidc("data", "put", "genome", "a/refs/genome")
    a.lidc("data", "share", "a/refs/genome", "--public")
    for transport in (nfd.path, a.json("info")["socket"]):
        env = os.environ | {"NDN_CLIENT_TRANSPORT": f"unix://{transport}", "HOME": str(tmp_path)}
        assert subprocess.run(command, env=env, capture_output=True).stdout == content


def test_of_two_agents_at_one_nfd_the_papers_client_gets_the_one_with_a_guest(sites, nfd):
    attached(sites, nfd, "b", {})
    guest = {"at": str(nfd.path), "name": "visitor", "apps": {"blast": "copy"}}
    a = configure(sites.org("a", start=False), {"nfd": str(nfd.path), "guests": [guest]}).start()
    eventually(lambda: "attached to NFD" in a.log.read_text())
    attached(sites, nfd, "c", {})
    assert "must be one of: blast" in as_the_paper(nfd.path, "/ndn/k8s/compute", application="other")
