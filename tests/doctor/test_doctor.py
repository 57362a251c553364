import asyncio
import time

import pytest

from lidc_agent.admin import keys
from lidc_agent.doctor import folder, peers
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW
from tests.isolation import isolation_by
from tests.processes import SHELL_APP
from tests.scenes import invited, pair


def found(site, status=0):
    return {(f["subject"], f["level"]): f["text"] for f in site.json("doctor", status=status)}


@pytest.mark.parametrize(("options", "level"), [(("--isolation", "none"), "warning"), ((), "ok")])
def test_a_real_job_finds_out_whether_it_can_read_the_keys(sites, options, level):
    isolation_by("bubblewrap")
    site = sites.org("a", *options, start=False)
    assert {("trial job", "ok"), ("isolation", level), ("agent", "warning")} <= found(site).keys()
    assert list((site.dir / "work").iterdir()) == []


def test_each_fault_is_named_and_hides_no_other(sites):
    site = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False)
    assert "seems to run a parameter as code" in found(site)["apps", "warning"]
    (site.dir / "keys/user.key").chmod(0o644)
    (site.dir / "policies/b.toml").write_text("[acept]")
    (site.dir / "apps/gone.toml").write_text('name = "gone"\ncommand = ["no-such-program"]')
    problems = {subject: text for (subject, level), text in found(site, 1).items() if level == "problem"}
    for subject, words in {
        "certificates": "chmod 600",
        "policies": "b.toml",
        "apps": "no-such-program",
    }.items():
        assert words in problems.pop(subject)
    assert problems == {}


def test_a_backend_out_of_reach_says_what_to_set(sites, tmp_path):
    site = sites.org("a", "--backend", "kubernetes", start=False)
    site.env["KUBECONFIG"] = str(tmp_path / "absent")
    assert "set `kubeconfig`" in found(site, 1)["backend", "problem"]


@pytest.mark.parametrize(("days", "level"), [(0, "ok"), (350, "warning"), (400, "problem")])
def test_certificates_near_their_end(sites, days, level):
    site = sites.org("a", start=False)
    assert [f.level for f in folder.certificates(Folder(site.dir), time.time() + days * 86400)] == [level]


async def asked(machine):
    seen = await machine.session().call(OVERVIEW, Nothing())
    findings = await peers.findings(
        machine.session("agent"), seen, machine.agent.overlay.announcer.profile.addresses
    )
    return {finding.subject: (finding.level, finding.text) for finding in findings}


@pytest.mark.parametrize(("skew_s", "level"), [(5, "ok"), (-90, "warning"), (900, "problem")])
async def test_a_wrong_clock_is_found_even_when_it_stops_jobs(world, skew_s, level):
    a, b = await pair(world)
    b.host.skew_s = skew_s
    assert {subject: told[0] for subject, told in (await asked(a)).items()} == {"peers": "ok", "clock": level}


async def test_an_address_that_peers_cannot_reach_is_found_although_jobs_flow(world):
    a, b = await world.org("a"), await world.org("b", settings={"addresses": ["nowhere:1"]})
    await world.connect(a, b)
    level, text = (await asked(b))["peers"]
    assert (level, "a/main cannot reach us at nowhere:1" in text) == ("warning", True)


async def test_a_standby_that_could_not_take_over_is_found_at_both_ends(world):
    a = await world.org("a")
    root = a.folder.keystore.key_path("root")
    offline = root.rename(root.with_name("offline"))
    spare = await invited(world, a, "cluster", "spare")
    await spare.start()
    await asyncio.sleep(10)
    assert [finding.level for finding in folder.standbys(a.folder, a.host)] == ["warning"]
    await a.client().submit("work")
    await asyncio.sleep(10)
    for machine in (a, spare):
        [finding] = folder.standbys(machine.folder, machine.host)
        assert finding.text.startswith(
            "a/spare has no issuing key, so it could not take over the jobs of a/main"
        )
    keys.make_issuer(spare.folder, offline, spare.host)
    await spare.reload()
    await asyncio.sleep(10)
    assert [*folder.standbys(a.folder, a.host), *folder.standbys(spare.folder, spare.host)] == []


def test_settings_that_do_not_suit_this_machine_are_named(sites):
    site = sites.org("a", "--mem", "4000TiB", start=False)
    assert "more than this machine's" in found(site)["memory", "warning"]
    site.configure("login", 'groups = ["no-such-group"]\nsocket = "/run/lidc/login.sock"')
    assert "has no group 'no-such-group'" in found(site, 1)["settings", "problem"]
