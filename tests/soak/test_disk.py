"""The simulated disk keeps what fsync promises, and no more."""

import os
from random import Random

import pytest

from lidc_agent.admin import partners
from simulator.disk import SimStorage
from simulator.durability import Durability
from simulator.full_disk import writing_fails
from simulator.loop import Process


def outcomes(root, change):
    """All that 60 power cuts leave of a file that held `old`."""
    found, path = set(), root / "file"
    for seed in range(60):
        path.write_bytes(b"old")
        storage = SimStorage()
        storage.files = Durability(root, Random(seed))
        change(storage, path)
        storage.lose_unflushed()
        found.add(path.read_bytes() if path.exists() else None)
    return found


def replacing(syncs):
    def change(storage, path):
        (temporary := path.with_name("temporary")).write_bytes(b"new")
        if "file" in syncs:
            storage.sync(temporary)
        temporary.replace(path)
        if "folder" in syncs:
            storage.sync(path.parent)

    return change


def test_a_file_is_replaced_whole_only_with_both_syncs(tmp_path):
    assert outcomes(tmp_path, lambda storage, path: storage.write(path, b"new")) == {b"new"}
    assert outcomes(tmp_path, replacing(["file"])) == {b"old", b"new"}
    assert outcomes(tmp_path, replacing(["folder"])) > {b"", b"new", b"n\0\0"}


def test_a_removed_file_can_come_back(tmp_path):
    assert outcomes(tmp_path, lambda storage, path: path.unlink()) == {b"old", None}


def test_only_the_process_whose_disk_is_full_cannot_create_files(tmp_path):
    process, mkdir = Process(), os.mkdir
    with writing_fails(process, lambda: True):
        for create in ((tmp_path / "x").mkdir, (tmp_path / "x").touch):
            with pytest.raises(OSError, match="No space left"):
                process.context.run(create)
        (tmp_path / "other").touch()
    assert (os.listdir(tmp_path), os.mkdir) == (["other"], mkdir)


def test_a_full_disk_leaves_a_file_half_written(tmp_path):
    process, refusals = Process(), iter((False, True))
    with writing_fails(process, lambda: next(refusals)), pytest.raises(OSError, match="No space left"):
        process.context.run((tmp_path / "x").write_bytes, b"abcd")
    assert (tmp_path / "x").read_bytes() == b"ab"


async def test_a_denied_org_stays_denied_after_a_power_cut(world):
    a, b = await world.org("a"), await world.org("b")
    await world.connect(a, b)
    await a.kill()
    policy = partners.policy_path(a.folder, "b")
    for seed in range(20):
        policy.write_text("[accept]")
        a.disk.files = Durability(a.folder.root, Random(seed))
        partners.deny(a.folder, "b")
        a.disk.lose_unflushed()
        assert not policy.exists()
