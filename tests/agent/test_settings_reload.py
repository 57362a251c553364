"""SIGHUP reloads lidc.toml."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest
import tomlkit

from lidc_agent.agent.settings_reload import NotReloaded
from simulator.world import until
from tests.processes import eventually
from tests.scenes import pair, settled


async def reload_with(machine, **settings):
    """Returns the audit log's entry."""
    machine.folder.settings_path.write_text(tomlkit.dumps({"listen": machine.address} | settings))
    with suppress(NotReloaded):
        await machine.agent.reload_settings()
    return machine.agent.overlay.audit.latest("settings")["lidc.toml"]


async def test_a_waiting_job_starts_once_the_reloaded_settings_match_it(world):
    a, b = await pair(world, settings={"resources": {"time": "1m"}})
    client = a.client()
    job = await client.submit("work", require='TARGET.Region == "EU" && TARGET.LocalHour == 21', time="1h")
    assert (await settled(client, job)).state == "Pending"
    told = await reload_with(b, attributes={"Region": "EU"}, timezone="Asia/Tokyo", lake={"cache": "1GiB"})
    assert told == "reloaded; now in force: attributes, lake.cache, resources.time, timezone"
    await until(lambda: b.backend.launches, 5)
    assert b.agent._lake.options.cache_bytes == 2**30


@pytest.mark.parametrize("mistake", [{"timezone": "Mars"}, {"resources": {"mem": "lots"}}, {"lsiten": "x"}])
async def test_a_mistake_keeps_all_the_old_settings(world, mistake):
    a = await world.org("a", settings={"attributes": {"Region": "EU"}})
    told = await reload_with(a, attributes={"Region": "US"}, **mistake)
    assert told.startswith("not reloaded, so the old settings stay") and "lidc.toml:" in told
    await asyncio.sleep(2)
    assert a.agent.overlay.announcer.profile.attributes["Region"] == "EU"


async def test_settings_that_need_a_restart_are_named_and_left_alone(world):
    a = await world.org("a")
    told = await reload_with(
        a, listen="a:2", folders={"work": "other"}, slurm={"qos": "low", "apptainer": True}
    )
    assert (
        told
        == "reloaded; now in force: slurm.qos; restart the agent for: folders.work, listen, slurm.apptainer"
    )
    assert a.agent.overlay.announcer.profile.addresses == (a.address,)


def test_sighup_resizes_a_real_agent_and_doctor_notices_until_then(sites):
    site = sites.org("a", apps={"ok.toml": 'name = "ok"\ncommand = ["true"]'})
    eventually(lambda: "is running at" in site.log.read_text())
    path = site.dir / "lidc.toml"
    path.write_text(path.read_text().replace("cpu = 4", "cpu = 6"))
    assert "not in force in the running agent: resources.cpu; reload it" in site.lidc("doctor").stdout
    os.kill(site.process.pid, signal.SIGHUP)
    eventually(lambda: "now in force: resources.cpu" in site.log.read_text())
    site.lidc("wait", site.lidc("submit", "ok", "--cpu", 6).stdout.strip())
    assert "not in force" not in site.lidc("doctor").stdout
    assert site.stop() == 0
