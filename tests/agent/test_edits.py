import asyncio
import sqlite3
from collections import namedtuple
from contextlib import closing

import psutil
import pytest

from lidc_agent import LidcError
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW
from simulator.backend import APP
from simulator.world import until
from tests.scenes import pair, settled


async def problems(machine):
    await asyncio.sleep(2)
    return (await machine.session().call(OVERVIEW, Nothing())).problems


async def test_an_app_is_advertised_within_two_seconds_and_withdrawn_with_its_file(world):
    a, b = await pair(world)
    path = b.folder.apps / "new.toml"
    path.write_text(APP.replace('name = "work"', 'name = "new"'))
    await until(lambda: a.agent.overlay.view.offering("NEW"), 2)
    path.unlink()
    await until(lambda: not a.agent.overlay.view.offering("NEW"), 2)


async def test_an_app_that_cannot_run_or_is_defined_twice_is_reported_and_not_advertised(world):
    a = await world.org("a")
    (a.folder.apps / "other.toml").write_text('name = "other"\ncommand = ["absent"]')
    (a.folder.apps / "work2.toml").write_text(APP)
    other, twice = await problems(a)
    assert "other.toml: other is not offered" in other
    assert "work.toml defines work too" in twice
    assert [offer.name for offer in a.agent.overlay.announcer.profile.apps] == ["work"]


async def test_a_broken_edit_is_reported_by_line_and_the_last_good_version_stays(world):
    a, b = await pair(world)
    policy, app = b.folder.policies / "a.toml", b.folder.apps / "work.toml"
    good = policy.read_text()
    policy.write_text(good + "rank = '1 +'\n")
    app.write_text("\nnmae = 1\n" + APP)
    in_app, in_policy = await problems(b)
    assert "work.toml:2: nmae: unknown key" in in_app
    assert f"a.toml:{len(good.splitlines()) + 1}: accept.rank" in in_policy
    assert (await a.client().wait(await a.client().submit("work"))).state == "Completed"

    policy.write_text(good + "apps = []\n")
    app.write_text(APP)
    assert await problems(b) == ()
    assert "run only no app" in (await settled(a.client(), await a.client().submit("work"))).reason


async def test_a_policy_that_is_broken_at_start_allows_nothing_even_to_our_own_org(world):
    a = await world.org("a")
    await a.kill()
    (a.folder.policies / "a.toml").write_text("[accept")
    await a.start()
    assert (await settled(a.client(), await a.client().submit("work"))).state == "Pending"


async def test_state_on_nfs_or_from_a_newer_release_is_refused(world, monkeypatch):
    a = await world.org("a")
    await a.kill()
    with monkeypatch.context() as patch:
        mount = namedtuple("Mount", "mountpoint fstype")
        patch.setattr(psutil, "disk_partitions", lambda all: [mount("/", "ext4"), mount(str(a.root), "nfs4")])
        with pytest.raises(LidcError, match=r"is on nfs4.*set `state` under \[folders\]"):
            await a.start()
    with closing(sqlite3.connect(a.folder.state / "agent.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(LidcError, match="from a newer lidc-agent"):
        await a.start()
