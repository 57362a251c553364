"""Limits that a real agent would take too long to reach, in the simulator."""

import asyncio
from contextlib import aclosing

import pytest

from lidc_agent import LidcError
from lidc_agent.overlay import listener
from lidc_agent.protocol import admin, gossip
from lidc_agent.protocol.calls import Nothing
from lidc_agent.rpc import transfers
from lidc_agent.trust import replay
from tests.scenes import pair


async def test_thousands_of_calls_in_a_second_between_partners_are_all_answered(world):
    a, b = await pair(world)
    node, began = a.agent.overlay, a.host.now()
    for _ in range(3):
        await asyncio.gather(
            *(node.rpc.call(b.agent.overlay.me, gossip.PROBE, Nothing()) for _ in range(1000))
        )
    assert a.host.now() - began < 1


async def test_an_orgs_requests_in_a_minute_are_bounded(world, monkeypatch):
    a, b = await pair(world)
    monkeypatch.setattr(replay, "MAX_PER_MINUTE", 50)
    node, peer = a.agent.overlay, b.agent.overlay.me
    with pytest.raises(LidcError, match="a has made 50 requests in a minute, which is the limit"):
        for _ in range(101):
            await node.rpc.call(peer, admin.WIDEN, Nothing())
    await asyncio.sleep(60)
    await node.rpc.call(peer, admin.WIDEN, Nothing())


async def test_an_orgs_links_are_bounded(world, monkeypatch):
    a, b = await pair(world)
    monkeypatch.setattr(listener, "MAX_AGENT_LINKS_PER_ORG", 0)
    with pytest.raises(LidcError, match="links to this agent, which is the limit"):
        await a.agent.overlay._links._dial_address(b.agent.overlay.me, "bulk", b.address)


async def test_large_answers_that_an_org_never_fetches_push_out_only_its_own(world, monkeypatch):
    a, b = await pair(world)
    monkeypatch.setattr(transfers, "MAX_HELD_BYTES_PER_ORG", 25_000)
    holder, reader = b.agent.overlay, a.agent.overlay
    ours, first, *_, last = (
        holder.rpc.transfers.offer_bytes(who.me, bytes(10_000)) for who in (holder, reader, reader, reader)
    )

    async def size(node, ticket):
        async with aclosing(node.rpc.transfers.fetch(holder.me, ticket)) as pieces:
            return sum([len(piece) async for piece in pieces])

    assert await size(holder, ours) == await size(reader, last) == 10_000
    with pytest.raises(LidcError):
        await size(reader, first)
