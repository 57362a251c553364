"""What a runner finds in its work folder after a power cut."""

from random import Random
from unittest.mock import Mock

import pytest

from lidc_agent.backends.interface import Workspace
from lidc_agent.host.storage import Storage
from lidc_agent.runner import unchanged
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.conda import environments
from lidc_agent.runner.conda.prefixes import Prefix, Prefixes
from simulator.disk import SimStorage
from simulator.durability import Durability
from simulator.world import until
from tests.power import power_cut_after
from tests.scenes import pair, settled


async def test_a_workspace_that_a_power_cut_brings_back_is_removed_again(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 30}))
    workspace = b.backend.launches[0][1].workspace
    await a.client().wait(job)
    await until(lambda: not b.agent.runner.jobs())
    await b.kill()
    unknown = Workspace(workspace.root.with_name(f"{job.id}-2"))
    for one in (workspace, unknown):
        folders.create(one)
    await b.start()
    await until(lambda: not workspace.root.exists())
    assert unknown.root.exists()


@pytest.mark.parametrize("seed", range(8))
def test_what_staging_notes_for_the_outputs_survives_a_power_cut(seed, tmp_path):
    workspace, storage = Workspace(tmp_path / "attempt"), SimStorage()
    folders.create(workspace)
    (workspace.work / "input").write_text("as sent")
    (prefix := Prefix(tmp_path / "key-1")).root.mkdir()
    prefix.lock.write_text("@EXPLICIT\n")
    storage.files = Durability(tmp_path, Random(seed))
    unchanged.record(workspace, storage)
    environments._note_held(workspace, prefix, storage)
    storage.lose_unflushed()
    assert unchanged.Unchanged(workspace).has_file("input", (workspace.work / "input").stat())
    assert (workspace.root / environments.LOCK).read_text() == "@EXPLICIT\n"


def test_a_job_that_was_stopped_for_its_use_of_disk_stays_so_after_a_power_cut(tmp_path):
    folders.create(workspace := Workspace(tmp_path / "attempt"))
    with power_cut_after(tmp_path):
        folders.discard(workspace)
    assert folders.is_discarded(workspace)


def test_a_prefix_that_has_its_count_has_its_lock_after_a_power_cut(tmp_path):
    (prefix := Prefix(tmp_path / "conda/key-1")).root.mkdir(parents=True)
    (built := tmp_path / "built").mkdir()
    (lock := tmp_path / "lock").write_text("@EXPLICIT\n")
    with power_cut_after(tmp_path):
        Prefixes(Mock(), tmp_path, Storage())._move_in(prefix, built, lock, 0)
    assert (prefix.count.read_text(), prefix.lock.read_text()) == ("0", "@EXPLICIT\n")
