"""Plain listeners: public data, prefixes of local programs, and the paper's client."""

import asyncio
import logging
import os
import subprocess
from base64 import b64decode

import pytest
from cryptography.hazmat.primitives.serialization import load_der_private_key
from ndn.app_support.security_v2 import SafeBag
from ndn.encoding import Name, parse_and_check_tl, parse_data
from ndn.types import InterestNack

from lidc_agent.folder.layout import Folder
from lidc_agent.net import packet
from lidc_agent.trust.chain import verify_chain
from tests.interop.programs import as_the_paper, ask, configure, fetch, newest, run
from tests.processes import LIDC, Sites, eventually
from tests.requirements import need_ndn_program

pytestmark = pytest.mark.xdist_group("listeners")
COMPUTE, STATUS = "/ndn/k8s/compute", "/ndn/k8s/compute/status"
ALIGN_APP = """
name = "align"
command = ["sh", "-c", 'until [ -e release -o $1 != H ]; do sleep 0.1; done; echo $1 {cpus} {memory_mib}', "", "{sra}"]
stdout = "hits.txt"
params.sra = { type = "string" }
resources.mem = "64MiB"
"""
SHOW_APP = """
name = "show"
command = ["cat", "{reads}"]
params.reads = { type = "file", accession = "lake:a/sra/{accession}" }
resources.mem = "64MiB"
"""


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """`a` listens twice, with a guest at the second. `b` is its partner, and has no listener."""
    with Sites(tmp_path_factory.mktemp("listeners")) as sites:
        a, b = (
            sites.org(name, apps={"align.toml": ALIGN_APP, "show.toml": SHOW_APP}, start=False)
            for name in "ab"
        )
        a.plain, a.guests = sites.address(), sites.address()
        guest = {
            "at": f"tcp://{a.guests}",
            "name": "visitor",
            "apps": {"blast": "align", "show": "show"},
            "cpu": 6,
            "jobs": 1,
        }
        configure(a, {"listen": [a.plain, a.guests], "register": ["/edu/uni-a"], "guests": [guest]})
        sites.connect(a.start(), b.start())
        eventually(lambda: a.sees(b) == "alive")
        yield a, b


@pytest.mark.parametrize("size", [0, 1, 7000, 2**20 + 1, 2_200_000])
def test_a_public_file_of_any_size_and_the_longest_name_is_fetched_from_another_cluster(overlay, size):
    a, b = overlay
    path = f"{size}/" + "/".join(["é" * 10] * 46)
    (b.cwd / "file").write_bytes(content := os.urandom(size))
    b.lidc("data", "put", "file", f"b/{path}")
    b.lidc("data", "share", f"b/{path}", "--public")
    assert fetch(a.plain, newest(a.plain, f"/ndn/k8s/data/b/{path}")) == content


def test_only_what_is_public_is_served_and_a_reader_can_check_it_up_to_the_orgs_root(overlay):
    a, b = overlay
    (b.cwd / "db").mkdir()
    for version in ("old", "new"):
        (b.cwd / "db/one").write_text(version)
        b.lidc("data", "put", "db", "b/db")
    b.lidc("data", "share", "b/db", "--with", "a")
    name, own = "/ndn/k8s/data/b/db", b.json("info")["socket"]
    assert [ask(at, f"{name}/one/v=1/seg=0") for at in (a.plain, own)] == [None, None]
    b.lidc("data", "share", "b/db", "--public")
    assert [fetch(a.plain, f"{name}/one"), fetch(own, f"{name}/one/v=1")] == [b"new", b"old"]
    for missing in ("", "/one/v=3", "/one/v=2/seg=1", "/one/seg=0", "/..../one", "/one/v=2/x"):
        assert ask(a.plain, name + missing, can_be_prefix=True) is None

    async def with_its_certificates(app):
        wires, wanted = [], Name.from_str(f"{name}/one/v=2/seg=0")
        while not wires or wanted != parse_data(wires[-1])[0][:-2]:
            wires.append(
                bytes((await app.express_interest(wanted, can_be_prefix=True, need_raw_packet=True))[3])
            )
            wanted = parse_data(wires[-1])[3].signature_info.key_locator.name
        return wires

    segment, *chain = run(a.plain, with_its_certificates)
    (origin := verify_chain(tuple(chain))).verify(packet.parse_data(segment).signature)
    assert origin.principal.org.key == b.json("info")["key"]
    b.lidc("data", "share", "b/db", "--private")
    assert ask(own, f"{name}/one/v=2/seg=0") is None


def test_a_file_that_changed_in_place_is_not_signed(overlay):
    a, _ = overlay
    (a.cwd / "placed").write_text("before")
    a.lidc("data", "put", "placed", "a/placed", "--in-place")
    a.lidc("data", "share", "a/placed", "--public")
    (a.cwd / "placed").write_text("behind")
    assert ask(a.plain, "/ndn/k8s/data/a/placed/v=1/seg=0") is None


def test_a_plain_face_reaches_no_other_agent(overlay):
    a, b = overlay
    probe = [*Folder(b.dir).keystore.identity("agent").principal.prefix, *Name.from_str("/call/probe")]
    assert b"not signed" in ask(a.json("info")["socket"], probe)
    assert ask(a.plain, probe) is None


def test_a_local_program_serves_only_a_prefix_that_the_owner_allows(overlay, monkeypatch):
    a, _ = overlay
    monkeypatch.setattr(logging.getLogger("ndn.app"), "disabled", True)  # It logs each refusal as an error.

    async def program(app):
        def answer(name, *_):
            app.put_data(name, b"21 C")

        names = "/edu/uni-a/sensors", "/edu", "/edu/uni-b", "/ndn/k8s/compute"
        taken = [await app.register(name, answer) for name in names]
        read = await asyncio.to_thread(ask, a.guests, "/edu/uni-a/sensors/1")
        await app.unregister(names[0])
        with pytest.raises(InterestNack):
            await app.express_interest("/edu/uni-a/sensors/2")
        return taken, read

    for address in (a.plain, a.json("info")["socket"]):
        assert run(address, program) == ([True, False, False, False], b"21 C")


def test_the_papers_client_runs_a_job_as_the_guest_and_its_result_is_public(overlay):
    a, _ = overlay
    request = {"application": "BLAST", "sample_experiment": "H", "mem": "1Gi", "cpu": "2"}
    for closed in (a.plain, a.json("info")["socket"]):
        assert "takes no guests" in as_the_paper(closed, COMPUTE, **request)
    made = as_the_paper(a.guests, COMPUTE, **request)
    assert made == as_the_paper(a.guests, COMPUTE, **request), "the very same Interest"
    assert "1 unfinished jobs" in as_the_paper(a.guests, COMPUTE, application="blast", sample_experiment="x")
    eventually(lambda: as_the_paper(a.guests, STATUS, job_name=made["name"])["status"] == "Running")
    (a.dir / f"work/{made['name']}-1/work/release").touch()
    ended = eventually(lambda: as_the_paper(a.guests, STATUS, job_name=made["name"]).get("message"))
    assert fetch(a.plain, newest(a.plain, ended.split()[-1])) == b"H 2 1024\n"
    assert "guest-visitor@a" in a.lidc("audit").stdout


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"application": "align"}, "must be one of: blast"),
        ({"cpu": "7"}, "may have 6 CPUs"),
        ({"cpu": "5", "sample_experiment": "x"}, "no cluster that guests may use"),
        ({"mem": "9"}, "8GiB"),
        ({"mem": "lots"}, "mem:"),
        ({"sample_experiment": "lake:a/placed"}, "only letters"),
        ({"sample_experiment": ["x"]}, "sample_experiment"),
    ],
)
def test_a_guest_is_held_to_its_policy(overlay, fields, words):
    assert words in as_the_paper(overlay[0].guests, COMPUTE, **{"application": "blast"} | fields)


def test_a_guest_is_told_nothing_of_a_users_job(overlay):
    job = overlay[0].json("run", "align", "sra=x", "--out", "mine")["id"]
    assert "has no job" in as_the_paper(overlay[0].guests, STATUS, job_name=job)


@pytest.mark.parametrize(
    ("ndn", "words"),
    [
        ({"register": ["/ndn"]}, "overlaps"),
        ({"register": ["/"]}, "overlaps"),
        ({"listen": ["6363"]}, "HOST:PORT"),
        ({"guests": [{"at": "/run/x", "name": "visitor", "apps": {"a": "b"}}]}, "one of `listen`"),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(sites, ndn, words):
    site = sites.org("a", apps={}, start=False)
    told = configure(site, ndn).lidc("agent", status=1).stderr
    assert (words in told, "lidc.toml:" in told) == (True, True), told


def output_of(site, home, *command, **options):
    env = site.env | {"HOME": str(home)}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True, **options).stdout


def test_a_users_key_is_exported_for_ndnsec_under_a_passphrase(overlay, tmp_path):
    site, bag = overlay[0], tmp_path / "mine.safebag"
    assert "passphrase" in site.lidc("keys", "export", bag, status=2).stderr
    output_of(site, tmp_path, *LIDC, "keys", "export", bag, input="sésame\r\n")
    inside = SafeBag.parse(parse_and_check_tl(b64decode(bag.read_text()), 128))
    key = load_der_private_key(bytes(inside.encrypted_key_bag), "sésame".encode())
    assert key.public_key() == Folder(site.dir).keystore.identity("user").key.curve_key
    assert bag.stat().st_mode & 0o077 == 0
    assert "exists" in site.lidc("keys", "export", bag, status=1).stderr


def test_ndnsec_imports_an_exported_key(overlay, tmp_path):
    ndnsec, site, bag = need_ndn_program("ndnsec"), overlay[0], tmp_path / "mine.safebag"
    identity = output_of(site, tmp_path, *LIDC, "keys", "export", bag, input="sésame\n").strip()
    output_of(site, tmp_path, ndnsec, "import", "-P", "sésame", bag)
    assert identity in output_of(site, tmp_path, ndnsec, "list")


def test_a_guest_reads_nothing_that_is_shared_only_with_its_org_and_no_person_gets_its_name(overlay):
    a, request = overlay[0], {"application": "show", "sample_experiment": "SRR2931415"}
    (a.cwd / "reads").write_text("ACGT")
    a.lidc("data", "put", "reads", "a/sra/SRR2931415")
    a.lidc("data", "share", "a/sra/SRR2931415", "--with", "a")
    assert "may not read it" in as_the_paper(a.guests, COMPUTE, **request)
    a.lidc("data", "share", "a/sra/SRR2931415", "--with", "guest-visitor@a")
    made = as_the_paper(a.guests, COMPUTE, **request)
    eventually(lambda: as_the_paper(a.guests, STATUS, job_name=made["name"])["status"] == "Completed")
    assert "kept for guests" in a.lidc("invite", "--user", "guest-visitor", status=2).stderr
