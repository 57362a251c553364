"""How a transfer reacts to congestion, to loss, and to a hop that takes only standard packets."""

import asyncio
from collections import Counter, deque

import pytest

from lidc_agent.client import datasets
from lidc_agent.net.packet import MAX_PACKET_BYTES, Data, Interest, Nack, Reason
from lidc_agent.protocol.calls import WIDE_PIECE_BYTES
from lidc_agent.rpc.pipeline import QUEUE_BYTES, QUEUE_S, Window
from tests.lake.scenes import MIB, REF, orgs, share, stored
from tests.scenes import is_call


async def shared_dataset(world, size):
    a, b = await orgs(world, "a", "b")
    content = await stored(a, size)
    await share(a, "b")
    return b, content


@pytest.mark.parametrize("fault", ["congestion", "loss"])
async def test_a_failed_piece_keeps_the_others_in_flight_and_the_pieces_wide(world, tmp_path, fault):
    reader, content = await shared_dataset(world, 24 * MIB)
    asked, failed, sent = {}, [], Counter()

    def tap(sender, receiver, packet):
        if is_call(packet, "sealed", Interest) and sender == receiver:
            asked[packet.name] = packet
        if not (is_call(packet, "sealed", Data) and sender == receiver):
            return [packet]
        if len(packet.wire) > WIDE_PIECE_BYTES and len(failed) < 3:
            failed.append(packet)
            return [Nack(asked[packet.name], Reason.CONGESTION)] if fault == "congestion" else []
        sent["wide" if len(packet.wire) > MAX_PACKET_BYTES else "narrow"] += len(packet.content) - 28
        return [packet]

    world.wires.tap = tap
    await datasets.get(reader.session(), REF, tmp_path / "copy")
    assert ((tmp_path / "copy").read_bytes(), len(failed)) == (content, 3)
    assert sent.total() - len(content) < 2**14  # The listing is sealed too.
    assert sent["narrow"] < MIB


async def test_a_path_that_silently_drops_wide_pieces_gets_narrow_ones(world, tmp_path):
    reader, content = await shared_dataset(world, 4 * MIB)
    world.wires.tap = lambda sender, receiver, packet: (
        [] if isinstance(packet, Data) and len(packet.wire) > MAX_PACKET_BYTES else [packet]
    )
    async with asyncio.timeout(15):
        await datasets.get(reader.session(), REF, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content


@pytest.mark.parametrize(("bytes_per_s", "round_trip_s"), [(400e6, 0.01), (20e6, 0.1)])
def test_the_window_keeps_a_path_full_and_its_queue_short(bytes_per_s, round_trip_s):
    window, size, flying, now, arrival, sizes = Window(), 2**17, deque(), 0.0, 0.0, []
    for _ in range(3000):
        while len(flying) * size < window.size_bytes:
            arrival = max(now + round_trip_s, arrival + size / bytes_per_s)
            flying.append((now, arrival, window.delivered_bytes))
        asked_at, now, delivered_before = flying.popleft()
        window.came(size, now - asked_at, delivered_before, may_grow=True)
        sizes.append(window.size_bytes)
    queue_bytes = min(QUEUE_BYTES, bytes_per_s * QUEUE_S)
    assert min(sizes[500:]) > bytes_per_s * round_trip_s + queue_bytes / 2
    assert max(sizes[500:]) <= 2 * (bytes_per_s * round_trip_s + queue_bytes + size)


def test_one_full_queue_halves_the_window_once():
    window = Window()
    window.came(MIB, 0.01, 0, may_grow=True)
    before = window.size_bytes
    for _ in range(5):
        window.congested(asked_at=1.0, now=2.0)
    assert window.size_bytes == before // 2
