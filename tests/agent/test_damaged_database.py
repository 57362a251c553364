"""A database that is damaged, lost or not this agent's is refused, and never replaced in silence."""

import asyncio
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import backups, init, keys, restore
from lidc_agent.client import datasets
from lidc_agent.folder import layout
from lidc_agent.host.database_check import DamagedDatabase
from simulator.loop import Crash
from simulator.world import Machine
from tests.formats.archive import unpack
from tests.lake.scenes import REF, stored, tree
from tests.scenes import backed_up, invited, pair


def zero_table(path, table="jobs"):
    with closing(sqlite3.connect(path)) as database:
        [(page,)] = database.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,))
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with open(path, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))


def change(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 8192 * 4096]),
    "a byte short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "deleted": Path.unlink,
    "with its folder": lambda path: shutil.rmtree(path.parent),
    "text": lambda path: path.write_bytes(b"text" * 1024),
    "no tables": lambda path: (path.unlink(), change(path, "PRAGMA journal_mode = WAL")),
    "zeroed page": zero_table,
}


def content(path):
    return path.read_bytes() if path.exists() else None


@pytest.mark.parametrize("kind", [*DAMAGE, "no rows", "another's", "old copy"])
async def test_it_is_refused_and_left_as_it_is_until_it_is_restored(world, kind):
    a, b = await pair(world)
    await a.kill()
    path, old = a.folder.database_path, a.folder.database_path.read_bytes()
    await a.start()
    job, backup = await a.client().wait(await a.client().submit("work")), backed_up(a)
    await a.kill()
    await b.kill()
    others = {
        "no rows": lambda path: change(path, "DELETE FROM jobs; DELETE FROM counters"),
        "another's": lambda path: shutil.copy(b.folder.database_path, path),
        "old copy": lambda path: path.write_bytes(old),
    }
    (DAMAGE | others)[kind](path)
    before = content(path), backup.read_bytes()

    with pytest.raises(DamagedDatabase, match="lidc restore FILE"):
        await a.start()
    for command in (a.invite, lambda: backups.back_up(a.folder, backup)):
        with pytest.raises(DamagedDatabase):
            command()
    assert (content(path), backup.read_bytes()) == before

    restore.stage_restore(a.folder, backup)
    await a.start()
    assert (await a.client().status(job)).state == "Completed"
    with closing(a.folder.database()) as database:
        assert database.value("SELECT count(*) FROM attempts") == 0  # None of b's was carried over.


@pytest.mark.parametrize("kind", DAMAGE)
async def test_so_is_that_of_the_first_release(world, kind):
    unpack(Path(__file__).parents[1] / "formats/v1.tar.xz", world.root)
    await asyncio.sleep(60)
    a = Machine(world, "a")
    DAMAGE[kind](a.folder.database_path)
    with pytest.raises(DamagedDatabase):
        await a.start()
    restore.stage_restore(a.folder, world.root / "backup.tar")
    await a.start()
    assert len(await datasets.get(a.session(), REF, a.root / "ref")) == 1


@pytest.mark.parametrize("steps", range(12))
async def test_a_first_start_that_is_cut_off_can_be_made_again(world, steps):
    a, left = Machine(world, "a"), iter(range(steps))
    init.create_org(a.folder, "a", "main", "ada", init.Choices(a.address), a.host)

    def step(step):
        if next(left, None) is None:
            raise OSError("cut off")

    a.disk.on_step = step
    with suppress(OSError, Crash):
        await a.start()
    a.disk.on_step = lambda step: None
    await a.kill()
    await a.start()
    assert await datasets.listed(a.session()) == []


async def test_state_can_be_moved_with_its_files_and_not_without(world, tmp_path):
    a = await world.org("a")
    job, old = await a.client().wait(await a.client().submit("work")), a.folder.state
    await a.kill()
    with open(a.folder.settings_path, "a") as settings:
        settings.write(f'\n[folders]\nstate = "{tmp_path}/local"\n')
    with pytest.raises(DamagedDatabase, match=f"is missing.*last ran on .* with {old}/agent.db"):
        await a.start()
    shutil.copytree(old, tmp_path / "local", dirs_exist_ok=True)
    await a.start()
    assert (await a.client().status(job)).state == "Completed"


async def test_an_empty_restore_keeps_the_lakes_files_and_the_revocations_that_can_be_read(world):
    a = await world.org("a")
    bo, kept = await invited(world, a, "user", "bo"), await stored(a, 1000)
    keys.revoke_user(a.folder, "bo", a.host)
    await a.kill()
    with pytest.raises(LidcError, match="is sound"):
        restore.stage_empty(a.folder)
    zero_table(a.folder.database_path)
    restore.stage_empty(a.folder)
    await a.start()
    assert (await a.client().wait(await a.client().submit("work"))).state == "Completed"
    assert list(tree(a.folder.lake / "set-aside").values()) == [kept]
    with pytest.raises(LidcError, match="revoked"):
        await bo.client().submit("work")


@pytest.mark.parametrize("kind", ["deleted", "emptied", "halved"])
async def test_a_running_agent_stops_when_its_database_is_lost(world, kind):
    a = await world.org("a")
    change(a.folder.database_path, "PRAGMA wal_checkpoint(TRUNCATE)")
    await asyncio.sleep(2)
    DAMAGE[kind](a.folder.database_path)
    with pytest.raises(DamagedDatabase, match="lidc restore"):
        await asyncio.wait_for(a.agent.ended, 10)


async def test_a_large_database_is_checked_after_the_start_and_then_refused(world, monkeypatch):
    a = await world.org("a")
    await a.kill()
    monkeypatch.setattr(layout, "CHECKED_AT_OPEN_BYTES", 0)
    zero_table(a.folder.database_path, "samples")
    with closing(a.folder.database()) as database:
        for statement in ("SELECT * FROM samples", "DELETE FROM audit"):
            with pytest.raises(DamagedDatabase):
                database.execute(statement)
    await a.start()
    with pytest.raises(DamagedDatabase):
        await asyncio.wait_for(a.agent.ended, 10)
    await a.kill()
    with pytest.raises(DamagedDatabase):
        await a.start()


async def test_a_running_agent_stops_when_a_command_finds_damage(world):
    a = await world.org("a")
    zero_table(a.folder.database_path, "samples")
    with pytest.raises(DamagedDatabase):
        backed_up(a)
    with pytest.raises(DamagedDatabase):
        await asyncio.wait_for(a.agent.ended, 10)
