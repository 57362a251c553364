"""Transfers: from the nearest holder, once, and on from where they broke off."""

import asyncio
import os
from dataclasses import replace

import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.net.packet import MAX_PACKET_BYTES, Data
from simulator.world import sees, until
from tests.lake.scenes import MIB, REF, mibs, orgs, overwritten, run_on, share, stored, traffic, tree, write
from tests.scenes import deaths, invited, settled


def near_each_other(world, *names):
    world.wires.rtt_ms = lambda one, other: 2 if {one, other} == set(names) else 80


def damage(machine):
    blob = max((machine.folder.lake / "blobs").iterdir(), key=os.path.getsize)
    content = blob.read_bytes()
    blob.unlink()
    blob.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


async def test_jobs_that_want_one_input_at_once_or_later_fetch_it_once(world):
    a, b = await orgs(world, "a", "b")
    await stored(a, 3 * MIB)
    moved = traffic(world)
    jobs = [*await asyncio.gather(*(run_on(a, "b") for _ in range(6))), await run_on(a, "b")]
    assert ({job.state for job in jobs}, len(b.backend.launches)) == ({"Completed"}, 7)
    assert mibs(moved) == {("a", "b"): 3}


async def test_an_input_comes_from_the_nearest_holder(world):
    near_each_other(world, "b", "c")
    a, _, _ = await orgs(world, "a", "b", "c")
    await stored(a, 3 * MIB)
    await run_on(a, "b")
    moved = traffic(world)
    assert (await run_on(a, "c")).state == "Completed"
    assert mibs(moved) == {("b", "c"): 3}


async def test_a_corrupt_holder_costs_only_the_bad_part_and_mends_its_own_copy(world):
    near_each_other(world, "b", "c")
    a, b, _ = await orgs(world, "a", "b", "c")
    content = await stored(a, 4 * MIB)
    await run_on(a, "b")
    damage(b)
    moved = traffic(world)
    assert (await run_on(a, "c", retries=0)).state == "Completed"
    assert mibs(moved) == {("b", "c"): 4, ("a", "c"): 1}
    job = await a.client().submit(
        "work", {"input": f"lake:{REF.short}"}, require='TARGET.Org == "b"', retries=0
    )
    [result] = await a.client().fetch(await a.client().wait(job), world.root / "out")
    assert result.read_bytes() == content


async def test_a_holder_that_dies_halfway_is_replaced_by_the_next(world):
    near_each_other(world, "b", "c")
    a, _, _ = await orgs(world, "a", "b", "c")
    await stored(a, 12 * MIB)
    await run_on(a, "b")
    world.wires.bytes_per_s, moved = lambda sender, receiver: MIB, traffic(world)
    job = asyncio.create_task(run_on(a, "c", retries=0))
    await until(lambda: moved["b", "c"] > 7 * MIB)
    world.wires.dark.add("b")
    assert (await job).state == "Completed"
    assert 0 < moved["a", "c"] < 7 * MIB


async def test_a_copy_serves_jobs_and_users_while_the_origin_is_dead(world, tmp_path):
    a, _, _, d = await orgs(world, "a", "b", "c", "d")
    content = await stored(a, 2 * MIB)
    await share(a, "d")
    await run_on(d, "b")
    await a.kill()
    await until(lambda: sees(d, a) == "dead")
    assert (await run_on(d, "c", f"lake:{REF.short}@1")).state == "Completed"
    await datasets.get(d.session(), replace(REF, version=1), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content


async def test_a_reader_who_was_refused_gets_nothing_from_a_copy_when_the_origin_dies(world, tmp_path):
    a, _, d = await orgs(world, "a", "b", "d")
    await stored(a, 2 * MIB)
    await share(a, "d")
    await run_on(d, "b")
    await share(a, private=True)
    with pytest.raises(LidcError, match="may not read it"):
        await datasets.get(d.session(), REF, tmp_path / "copy")
    await a.kill()
    await until(lambda: sees(d, a) == "dead")
    for name in (REF, replace(REF, version=1)):
        with pytest.raises(LidcError, match="a/main does not"):
            await datasets.get(d.session(), name, tmp_path / "copy")


@pytest.mark.parametrize("killed", [0, 1])
async def test_staging_goes_on_after_either_end_is_killed(world, killed):
    machines = await orgs(world, "a", "b")
    await stored(machines[0], 12 * MIB)
    world.wires.bytes_per_s, moved = lambda sender, receiver: MIB, traffic(world)
    job = asyncio.create_task(run_on(machines[0], "b", retries=0))
    await until(lambda: moved["a", "b"] > 9 * MIB)
    await machines[killed].kill()
    await asyncio.sleep(20)
    await machines[killed].start()
    assert (await job).state == "Completed"
    assert moved["a", "b"] < 16 * MIB


@pytest.mark.parametrize("killed", ["agent", "user"])
async def test_a_put_and_a_get_go_on_after_either_end_is_killed(world, tmp_path, killed):
    a = await world.org("a")
    bob, files = await invited(world, a, "user", "bob"), {f"d/{n}": a.host.secret(4 * MIB) for n in range(3)}
    source, target = write(tmp_path / "in", files), tmp_path / "out"
    world.wires.bytes_per_s, moved = lambda sender, receiver: MIB, traffic(world)
    for path, move in (
        (("bob", "a"), lambda session: datasets.put(session, source, REF)),
        (("a", "bob"), lambda session: datasets.get(session, REF, target)),
    ):
        moving = asyncio.create_task(move(session := bob.session()))
        await until(lambda path=path: moved[path] > 9 * MIB)
        if killed == "agent":
            await a.kill()
            await asyncio.sleep(20)
            await a.start()
        else:
            moving.cancel()
            await asyncio.wait([moving])
            await session.close()
            moving = move(bob.session())
        await moving
        assert moved[path] < 16 * MIB
    assert tree(target) == files


async def test_a_new_version_of_a_folder_moves_only_its_new_files(world, tmp_path):
    a = await world.org("a")
    bob, same = await invited(world, a, "user", "bob"), a.host.secret(2 * MIB)
    moved = traffic(world)
    await datasets.put(bob.session(), write(tmp_path / "db", {"one": same, "twin": same}), REF)
    await datasets.put(bob.session(), write(tmp_path / "db", {"new": a.host.secret(MIB)}), REF)
    assert mibs(moved) == {("bob", "a"): 3}
    assert sorted(map(len, tree(a.folder.lake / "blobs").values())) == [MIB, 2 * MIB]


async def test_a_relay_sees_only_ciphertext_in_standard_packets(world):
    hidden = {"listen": None}
    relay, a, b = (
        await world.org("r", offers=False),
        await world.org("a", False, settings=hidden),
        await world.org("b", settings=hidden),
    )
    for guest in (a, b):
        await guest.join(relay.invite())
    await until(lambda: sees(a, b) == sees(b, a) == "alive")
    await a.allow("b")
    await b.allow("a")
    content, seen = await stored(a, 2 * MIB), []
    world.wires.tap = lambda sender, to, packet: [seen.append(packet) or packet] if to == "r" else [packet]
    job = await a.client().wait(await a.client().submit("work", {"input": f"lake:{REF.short}"}))
    wires = [packet.wire for packet in seen if isinstance(packet, Data)]
    assert (job.state, sum(map(len, wires)) > 4 * MIB, max(map(len, wires)) <= MAX_PACKET_BYTES) == (
        "Completed",
        True,
        True,
    )
    assert not any(secret in wire for wire in wires for secret in (content[:16], content[-16:], b"ecoli"))


async def test_a_holder_behind_a_firewall_dials_the_link_for_its_data(world):
    b, a = await world.org("b"), await world.org("a", offers=False, settings={"listen": None})
    await world.connect(b, a)
    await stored(a, 8 * MIB)
    sizes = []
    world.wires.tap = lambda sender, to, packet: (
        [sizes.append(len(packet.wire)) or packet]
        if (sender, to, type(packet)) == ("a", "b", Data)
        else [packet]
    )
    await a.client().wait(await a.client().submit("work", {"input": f"lake:{REF.short}"}))
    assert sum(size for size in sizes if size > MAX_PACKET_BYTES) > 6 * MIB


async def test_a_transfer_that_fills_a_slow_path_shows_its_progress_and_starves_nothing(world):
    a, b = await orgs(world, "a", "b")
    await stored(a, 12 * MIB)
    world.wires.bytes_per_s, dead = lambda sender, receiver: 200_000, deaths([a, b])
    client = a.client()
    large = await settled(client, await client.submit("read", {"data": f"lake:{REF.short}"}), 30)
    assert "b/main is fetching its inputs: 4" in large.reason
    assert "% of 12MiB, from a/main" in large.reason
    assert (await client.wait(await client.submit("work"), timeout=5)).state == "Completed"
    assert ((await client.wait(large, timeout=45)).state, dead) == ("Completed", [])


async def test_many_transfers_at_once_on_a_very_slow_path_get_nobody_suspected(world, tmp_path):
    a, b = await orgs(world, "a", "b")
    files, states = write(tmp_path / "in", {str(n): a.host.secret(300_000) for n in range(8)}), set()
    world.wires.bytes_per_s = lambda sender, receiver: 100_000
    for machine in (a, b):
        machine.agent.overlay.view.cluster_changed.connect(lambda cluster: states.add(cluster.liveness.state))
    job = await a.client().wait(await a.client().submit("work", {"input": sorted(files.iterdir())}))
    assert (job.state, states) == ("Completed", {"alive"})


async def test_a_jobs_output_goes_from_runner_to_runner(world):
    a, _, _ = await orgs(world, "a", "b", "c")
    await stored(a, 3 * MIB)
    client, moved = a.client(), traffic(world)
    params = {"input": f"lake:{REF.short}", "text": "x", "seconds": 30}
    first = await client.submit("work", params, require='TARGET.Org == "b"')
    assert (await run_on(a, "c", f"job:{first.id}/out.txt")).state == "Completed"
    assert mibs(moved) == {("a", "b"): 3, ("b", "a"): 3, ("b", "c"): 3}


async def test_nothing_is_written_through_a_link_in_the_users_folder(world, tmp_path):
    a = await world.org("a")
    await datasets.put(a.session(), write(tmp_path / "in", {"sub/profile": b"theirs", "top": b"theirs"}), REF)
    elsewhere, out = write(tmp_path / "elsewhere", {"profile": b"mine"}), tmp_path / "out"
    out.mkdir()
    (out / "top").symlink_to(elsewhere / "profile")
    (out / "sub").symlink_to(elsewhere)
    with pytest.raises(LidcError, match="sub is a link"):
        await datasets.get(a.session(), REF, out)
    (out / "sub").unlink()
    await overwritten(a, out)
    assert (tree(elsewhere), tree(out)) == ({"profile": b"mine"}, tree(tmp_path / "in"))


async def test_a_bad_chunk_is_told_with_its_dataset_and_holder(world, tmp_path):
    a, _ = await orgs(world, "a", "b")
    await stored(a, 100)
    [blob] = (a.folder.lake / "blobs").iterdir()
    blob.chmod(0o600)
    blob.write_bytes(bytes(100))
    told = "a/refs/ecoli@1 is damaged in the lake of a/main: the file is gone or does not match"
    assert told in (await run_on(a, "b", retries=0)).reason
    with pytest.raises(LidcError, match=told):
        await datasets.get(a.session(), REF, tmp_path / "copy")
