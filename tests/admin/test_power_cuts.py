"""What an admin's command has done lasts through a power cut, and one that a power cut interrupts harms nothing."""

import shutil
from contextlib import suppress
from itertools import count
from random import Random

import pytest

from lidc_agent.admin import backups, keys, restore
from lidc_agent.admin.backup_file import SET_UP
from lidc_agent.client import datasets
from lidc_agent.folder.pairing import Pairing
from simulator.disk import SimStorage
from simulator.durability import Durability
from simulator.loop import Crash
from tests.lake.scenes import REF, stored
from tests.power import WorstLuck
from tests.scenes import backed_up

DATA_BYTES = 100_000


def set_up_of(machine):
    paths = (path for name in SET_UP for path in (machine.root / name).iterdir())
    return {path: path.read_bytes() for path in (*paths, machine.folder.settings_path)}


def is_interrupted(machine, command, after_steps, luck):
    """Cuts the power at that write or sync of the command, or else when it has ended."""
    left = iter(range(after_steps))

    def step(step):
        if next(left, None) is None:
            raise Crash

    machine.disk.files, machine.disk.on_step = Durability(machine.root, luck), step
    has_ended = False
    with suppress(Crash):
        command()
        has_ended = True
    machine.disk.on_step = lambda step: None
    machine.disk.lose_unflushed()
    return not has_ended


async def with_a_job_and_data(world):
    a = await world.org("a")
    await stored(a, DATA_BYTES)
    return a, await a.client().wait(await a.client().submit("work"))


async def assert_has(machine, job):
    await machine.start()
    assert (await machine.client().status(job)).state == "Completed"
    [path] = await datasets.get(machine.session(), REF, machine.root.with_name("ref"))
    assert path.stat().st_size == DATA_BYTES
    path.unlink()
    await machine.kill()


async def test_a_backup_outlasts_a_power_cut(world, tmp_path):
    a, job = await with_a_job_and_data(world)
    await a.kill()
    (disk := tmp_path / "backups").mkdir()
    a.disk.files = Durability(disk, WorstLuck())
    backups.back_up(a.folder, disk / "a.tar")
    a.disk.lose_unflushed()
    a.disk.files = None
    shutil.rmtree(a.root)
    restore.stage_restore(a.folder, disk / "a.tar")
    await assert_has(a, job)


@pytest.mark.parametrize("luck", [WorstLuck, lambda: Random(1)], ids=["worst", "random"])
async def test_a_restore_to_a_new_folder_is_whole_or_can_be_run_again(world, luck):
    a, job = await with_a_job_and_data(world)
    await a.kill()
    backup, set_up, chance = backed_up(a), set_up_of(a), luck()
    for steps in count():
        shutil.rmtree(a.root)
        a.root.mkdir()
        interrupted = is_interrupted(a, lambda: restore.stage_restore(a.folder, backup), steps, chance)
        if interrupted and not a.folder.settings_path.exists():
            restore.stage_restore(a.folder, backup)
        assert set_up_of(a) == set_up, steps
        await assert_has(a, job)
        if not interrupted:
            break


@pytest.mark.parametrize("luck", [WorstLuck, lambda: Random(1)], ids=["worst", "random"])
async def test_a_staged_restore_is_finished_after_a_power_cut(world, luck):
    a, job = await with_a_job_and_data(world)
    await a.kill()
    backup, chance = backed_up(a), luck()
    for steps in count():
        a.disk.files = None
        shutil.rmtree(a.root)
        restore.stage_restore(a.folder, backup)
        interrupted = is_interrupted(a, lambda: restore.finish_restore(a.folder, a.host), steps, chance)
        assert interrupted or not restore.is_staged(a.folder)
        await assert_has(a, job)
        if not interrupted:
            break


async def test_a_restore_keeps_the_shipped_apps_history_through_a_power_cut(world):
    a = await world.org("a")
    await a.kill()
    (history := a.folder.state / "shipped/BLAST/1.toml").parent.mkdir(parents=True, exist_ok=True)
    history.write_text('name = "BLAST"')
    backup = backed_up(a)
    shutil.rmtree(a.root)
    restore.stage_restore(a.folder, backup)
    assert not is_interrupted(a, lambda: restore.finish_restore(a.folder, a.host), 1000, WorstLuck())
    assert history.read_text() == 'name = "BLAST"'


async def test_a_restored_database_has_its_name_on_disk_before_it_is_paired(world, monkeypatch):
    """The simulated disk does not track a database's name, so this looks at the order of the steps."""
    a = await world.org("a")
    await a.kill()
    restore.stage_restore(a.folder, backed_up(a))
    staged, steps, save = a.folder.state / "restored/agent.db", [], Pairing.save

    def pair(self, database):
        steps.append("paired")
        save(self, database)

    monkeypatch.setattr(SimStorage, "sync", lambda self, path: steps.append((path, staged.exists())))
    monkeypatch.setattr(Pairing, "save", pair)
    restore.finish_restore(a.folder, a.host)
    assert (a.folder.state, False) in steps[: steps.index("paired")]


async def test_a_new_root_key_outlasts_a_power_cut(world):
    a = await world.org("a")
    await a.kill()
    a.disk.files = Durability(a.root, WorstLuck())
    keys.rotate(a.folder, None, a.host)
    path = a.folder.keystore.key_path("root")
    new = path.read_bytes()
    a.disk.lose_unflushed()
    assert path.read_bytes() == new


async def test_the_first_job_of_a_new_agent_outlasts_a_power_cut(world, monkeypatch):
    (world.root / "a").mkdir(parents=True)
    files = Durability(world.root, WorstLuck())
    monkeypatch.setattr(SimStorage, "sync", lambda self, path: files.flush(path))
    a, job = await with_a_job_and_data(world)
    await a.kill()
    files.flush(a.folder.settings_path)  # The simulator writes it as an editor would.
    files.cut_power()
    await assert_has(a, job)
