import shutil
from collections import namedtuple

import msgpack
import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.lake.files import list_path
from lidc_agent.lake.steps import at_once
from lidc_agent.net.packet import Data, make_data
from lidc_agent.protocol import lake
from lidc_agent.protocol.codec import Malformed, decode
from lidc_agent.protocol.data import CHUNK_BYTES, DataName, Listing
from simulator.backend import APP
from simulator.world import until
from tests.lake.scenes import REF, overwritten, tree, write
from tests.scenes import invited, is_call, pair, settled


@pytest.mark.parametrize("size", [0, 1, 8000, 8001, CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
async def test_a_file_comes_back_whole_at_every_boundary(world, tmp_path, size):
    a = await world.org("a")
    content = a.host.secret(size)
    (tmp_path / "in").write_bytes(content)
    await datasets.put(a.session(), tmp_path / "in", REF)
    await datasets.get(a.session(), REF, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == content


async def test_a_folder_and_any_part_of_it_come_back(world, tmp_path):
    a = await world.org("a")
    files = {"empty": b"", "é b/one@2": b"same", "é b/two": b"same"} | {
        f"many/{n}": b"%d" % n for n in range(300)
    }
    await datasets.put(a.session(), write(tmp_path / "in", files), REF)
    await datasets.get(a.session(), REF, tmp_path / "all")
    await datasets.get(a.session(), DataName("a", "refs/ecoli/é b"), tmp_path / "part")
    await datasets.get(a.session(), DataName.parse("a/refs/ecoli/é b/one@2@1"), tmp_path / "one")
    assert tree(tmp_path / "all") == files
    assert (tree(tmp_path / "part"), (tmp_path / "one").read_bytes()) == (
        {"one@2": b"same", "two": b"same"},
        b"same",
    )


async def test_changed_content_is_a_new_version_and_a_job_keeps_the_one_it_was_given(world, tmp_path):
    a, b = await pair(world)
    await b.allow("a", "")
    session, client, versions = a.session(), a.client(), []
    for text in ("first", "first", "second"):
        (tmp_path / "in").write_text(text)
        versions.append((await datasets.put(session, tmp_path / "in", REF)).version)
        if len(versions) == 1:
            job = await client.submit("work", {"input": "lake:a/refs/ecoli"})
    with pytest.raises(LidcError, match=f"an input of job {job.id}"):
        await session.call(lake.REMOVE, lake.Named(str(REF)))
    await b.allow("a", "[accept]")
    [result] = await client.fetch(await client.wait(job), tmp_path / "out")
    assert (versions, result.read_text()) == ([1, 1, 2], "first")
    await session.call(lake.REMOVE, lake.Named(str(REF)))
    assert set(tree(a.folder.lake / "blobs").values()) == {b"first"}


async def test_a_job_can_take_a_folder_and_anothers_output(world, tmp_path):
    a, b = await pair(world)
    app = APP.replace('name = "work"', 'name = "folder"').replace('"files"', '"dir"')
    (b.folder.apps / "folder.toml").write_text(app)
    await until(lambda: a.agent.overlay.view.offering("folder"))
    client = a.client()
    first = await client.wait(
        await client.submit("folder", {"input": write(tmp_path / "db", {"1": b"x", "d/2": b"y"})})
    )
    second = await client.wait(await client.submit("work", {"input": f"job:{first.id}/out.txt", "text": "w"}))
    assert [path.read_text() for path in await client.fetch(second, tmp_path / "out")] == ["wxy"]
    with pytest.raises(LidcError, match="takes a folder, not a file"):
        await client.submit("folder", {"input": first.outputs[0]})


async def test_knowing_a_name_or_a_hash_opens_nothing_of_someone_elses(world, tmp_path):
    a, b = await pair(world)
    (tmp_path / "in").write_text("private")
    await datasets.put(a.session(), tmp_path / "in", REF)
    bob = await invited(world, a, "user", "bob")
    for other in (bob, b):
        for attempt in (
            other.client().submit("work", {"input": "lake:a/refs/ecoli"}),
            datasets.get(other.session(), REF, tmp_path / "stolen"),
            other.session().call(lake.REMOVE, lake.Named(str(REF))),
        ):
            with pytest.raises(LidcError, match="may not read it"):
                await attempt
        assert await datasets.listed(other.session()) == []
    (tmp_path / "guess").write_text("1234567")
    shutil.copystat(tmp_path / "in", tmp_path / "guess")
    with pytest.raises(LidcError, match="does not match its hash"):
        await datasets.put(
            bob.session(), tmp_path / "guess", DataName("a", "bobs"), at_once(list_path(tmp_path / "in"))
        )
    for path in ("refs/ecoli", "refs/ecoli/inside", "refs", "jobs/x", "uploads/ada/x"):
        with pytest.raises(LidcError, match="choose another"):
            await datasets.put(bob.session(), tmp_path / "guess", DataName("a", path))
    assert b.backend.launches == []


async def test_a_transfer_survives_lost_segments(world, tmp_path):
    a, _ = await pair(world)
    content = a.host.secret(400_000)
    (tmp_path / "in").write_bytes(content)
    world.wires.tap = lambda s, r, packet: (
        [] if is_call(packet, "sealed") and a.host.random.random() < 0.05 else [packet]
    )
    client = a.client()
    job = await client.wait(await client.submit("work", {"input": tmp_path / "in"}))
    assert (await client.fetch(job, tmp_path / "out"))[0].read_bytes() == content


async def test_an_input_altered_on_the_way_is_never_given_to_the_program(world, tmp_path):
    a, b = await pair(world)
    (tmp_path / "in").write_text("honest")

    def alter(sender, receiver, packet):
        altered = receiver == "b" and is_call(packet, "sealed", Data) and len(packet.content) < 100
        return [
            make_data(packet.name, packet.content[:-1] + bytes([packet.content[-1] ^ 1]))
            if altered
            else packet
        ]

    world.wires.tap = alter
    job = await a.client().wait(await a.client().submit("work", {"input": tmp_path / "in"}, retries=0))
    assert (job.state, b.backend.launches) == ("Failed", [])
    assert "altered on the way" in job.reason


async def test_a_damaged_lake_file_is_not_delivered_and_replaces_nothing(world, tmp_path):
    a = await world.org("a")
    (tmp_path / "in").write_text("good")
    (tmp_path / "file").write_text("mine")
    await datasets.put(a.session(), tmp_path / "in", REF)
    [blob] = (a.folder.lake / "blobs").iterdir()
    blob.unlink()
    blob.write_text("evil")
    with pytest.raises(LidcError, match="does not match its hash"):
        await overwritten(a, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"
    assert not list(tmp_path.glob(".lidc-*"))
    assert (await datasets.put(a.session(), tmp_path / "in", REF)).version == 1
    await overwritten(a, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "good"


async def test_results_wait_at_the_runner_while_the_homes_disk_is_full(world, monkeypatch):
    a, _ = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 5}))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "total free")(2**40, 0))
        with pytest.raises(LidcError, match=r"takes no job until its admin makes room: the disk .* is full"):
            await a.client().submit("work")
        job = await settled(a.client(), job, 60)
        assert (job.state, "has no room" in job.reason) == ("Running", True)
    assert (await a.client().wait(job)).state == "Completed"


@pytest.mark.parametrize(
    "paths",
    [
        ["../x"],
        ["/etc/x"],
        ["a//b"],
        ["a/./b"],
        [""],
        ["a\0"],
        ["a", "a"],
        ["a", "a.b", "a/b/c"],
        ["x" * 256],
    ],
)
def test_a_listing_cannot_reach_outside_its_folder(paths):
    entries = [{"path": path, "size_bytes": 0, "chunks": b""} for path in paths]
    with pytest.raises(Malformed):
        decode(msgpack.packb({"folder": True, "entries": entries}), Listing)
